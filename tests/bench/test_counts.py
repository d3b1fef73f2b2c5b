"""`python -m bench --counts` agrees with what can be worked out by hand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import targets
from tests import simulator

pytestmark = pytest.mark.skipif(not simulator.active(), reason="the simulated GPU is not in use")
PARAMETERS = 300 * 512 + 4096
LOGITS = 128 * 1024


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("counts")
    own = "--parameters=300x512,4096", "--shape=128x1024", "-k=fp32|Lion|Cross-entropy"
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


def test_lion_is_counted_beside_timms(folder):
    """Ours reads three tensors and writes two. timm's keeps a temporary as large as the weights."""
    lion = case(folder, "against timm")
    assert lion["fusedopt"]["bytes_a_parameter"] == pytest.approx(20, rel=0.01)
    assert lion["fusedopt"]["scratch_mib"] < 0.01
    assert lion["peer"]["scratch_mib"] >= 4 * PARAMETERS / 2**20


def test_a_missed_target_is_marked():
    figures = {"launches": 7, "scratch_mib": 3}
    row = {"fusedopt": figures, "peer": figures, "targets": {"launches": 6, "scratch_mib": 3}}
    assert [cells[-1] for cells in targets.rows({"LAMB": row})] == [
        "at most 6, MISSED",
        "at most 3",
    ]


def test_the_table_says_where_it_comes_from(folder):
    text = (folder / "counts.md").read_text()
    assert text.startswith("Counted on a simulator") and "fusedopt / torch / torch fused" in text
