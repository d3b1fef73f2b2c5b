"""`python -m bench --counts` agrees with what can be worked out by hand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import simulator

pytestmark = [
    pytest.mark.skipif(not simulator.active(), reason="the simulated GPU is not in use"),
    pytest.mark.xdist_group("counts"),
]
PARAMETERS = 300 * 512 + 4096
LOGITS = 128 * 1024


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("counts")
    own = "--parameters=300x512,4096", "--shape=128x1024", "-k=fp32|Cross-entropy"
    command = [sys.executable, "-m", "bench", "--counts", *own, f"--out={out}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return out


def case(folder, ending):
    tables = json.loads((folder / "counts.json").read_text())["tables"].values()
    (found,) = (row for table in tables for name, row in table.items() if name.endswith(ending))
    return found


@pytest.mark.parametrize(
    ("ending", "contender", "passes", "copies"),
    [
        ("fp32", "fusedopt", 7, 4),  # reads four tensors and writes three
        ("fp32", "torch fused", 7, 4),
        ("fp32", "torch", 20, 5),  # eight operators, and a temporary for the denominator
        ("fp32, clipped", "fusedopt", 8, 4),  # the norm reads the gradients
        ("fp32, clipped", "torch fused", 10, 4),  # and scaling reads and writes them
    ],
)
def test_adamw_moves_and_holds_what_it_must(folder, ending, contender, passes, copies):
    figures = case(folder, ending)[contender]
    assert figures["bytes"] == pytest.approx(4 * PARAMETERS * passes, rel=0.01)
    assert figures["peak_bytes"] == pytest.approx(4 * PARAMETERS * copies, rel=0.01)
    assert figures["waits"] == 0


def test_torch_is_charged_its_real_launches(folder):
    assert case(folder, "fp32")["torch"]["launches"] == 8  # one for each list, not each tensor
    norm = case(folder, "fp32, clipped")["torch"]["by_name"]["aten._foreach_norm.Scalar"]
    assert norm["launches"] >= 2  # partial sums, and then their total


def test_torch_is_not_charged_for_logits_that_it_barely_touches(folder):
    """Two passes for the softmax, one to zero its gradient, and three for its backward."""
    figures = case(folder, "128 x 1,024")["torch"]
    assert figures["bytes"] == pytest.approx(2 * LOGITS * 6, rel=0.01)
    assert figures["peak_bytes"] == pytest.approx(2 * LOGITS * 4, rel=0.01)


def test_the_table_says_where_it_comes_from(folder):
    text = (folder / "counts.md").read_text()
    assert text.startswith("Counted on a simulator") and "fusedopt / torch / torch fused" in text
