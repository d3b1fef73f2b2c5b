"""A part of `python -m bench.sweep`: architectures that each write something in their own way."""

import pytest

from bench import sweep
from bench.architectures import ARCHITECTURES
from fusedopt.fusion.findings import NORM, ROTARY

# Each with whether it has a rotary embedding.
QUICK = {
    "transformers/qwen3": True,  # after the norms of q and k
    "transformers/gptj": True,  # partial and interleaved, with the split outside the helper
    "timm/eva02": True,  # after a class token
    "diffusers/flux": True,  # in a processor
    "transformers/t5": False,
}


@pytest.mark.parametrize("name", QUICK)
def test_results_match_and_nothing_is_left_to_torch(name, device, kernels):
    result = sweep.examine(ARCHITECTURES[name], device)
    assert result.verification, result.verification
    assert not result.verification.in_torch and not result.report.missed
    assert result.has(NORM) and result.has(ROTARY) == (ROTARY in str(result.report)) == QUICK[name]


@pytest.mark.cpu_only
def test_the_sweep_has_every_library():
    libraries = {name.partition("/")[0] for name in ARCHITECTURES}
    assert len(ARCHITECTURES) >= 50
    assert libraries == {"transformers", "timm", "torchvision", "diffusers"}
