"""The benchmarks page and the README's figures are what the result file generates."""

import json
import subprocess
import sys

import pytest

from bench import publish, published

RESULTS = json.loads(publish.RESULTS.read_text())
UNTIMED = {"counts": RESULTS["counts"]}
HEADLINE = "step[cpp-resnet50-AdamW]"


def made_up_run(gpu="none"):
    times = {"fusedopt": 100, "torch": 400, "torch fused": 200, "eager": 100, "timm": 300}
    cases = {name: {"time_us": dict(times)} for name in [*published.CASES, "unpublished"]}
    return {"machine": {"GPU": gpu, "CPU": "Abacus", "torch threads": 2}, "cases": cases}


def test_the_pages_are_what_the_result_file_generates():
    assert publish.PAGE.read_text() == publish.page(RESULTS), "run `python -m bench.publish`"
    assert publish.README.read_text() == publish.readme(RESULTS), "run `python -m bench.publish`"


def test_with_no_timings_the_pages_claim_none():
    assert "| AdamW | not timed |" in publish.page(UNTIMED)
    assert "Timed on" not in publish.readme(UNTIMED)


def test_ratios_compare_like_with_like():
    results = publish.with_run(UNTIMED, made_up_run())
    assert results["timings"]["cases"].keys() == published.CASES
    page, readme = publish.page(results), " ".join(publish.readme(results).split())
    assert "| AdamW | 2.00 | 2.00 | 4.00 | 4.00 |" in page and "CPU: Abacus" in page
    assert publish.NOT_TIMED not in page
    assert "2.00 times torch's speed" in readme


def test_exactly_the_cases_that_lose_are_listed_as_slower():
    run = made_up_run()
    run["cases"][HEADLINE]["time_us"]["torch fused"] = 50
    page = publish.page(publish.with_run(UNTIMED, run))
    _, *rows = page.split("| On a CPU | Speed | Reason |\n")[1].split("\n\n")[0].splitlines()
    assert rows == ["| AdamW (ResNet-50, `fused=True`) | 0.50 |  |"]


@pytest.mark.parametrize("run", [made_up_run("H100"), {"machine": {}, "tables": {"Layer": {}}}])
def test_a_run_of_another_kind_is_refused(run):
    with pytest.raises(ValueError, match="The page needs"):
        publish.with_run(UNTIMED, run)


def test_a_part_of_the_set_cannot_be_published():
    command = [sys.executable, "-m", "bench", "--publish", "-k", "AdamW"]
    result = subprocess.run(command, cwd=publish.ROOT, capture_output=True, text=True)
    assert result.returncode == 2 and "fixed set" in result.stderr
