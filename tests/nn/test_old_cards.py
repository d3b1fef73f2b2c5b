"""The layers' kernels use no instruction that Pascal cards lack."""

import pytest

from fusedopt.runtime.compat import triton_compiler
from tests.gpu_compiler import launches, target
from tests.nn.channel_norm.test_compiled import call
from tests.nn.test_compiled import norm

CALLS = {
    "single-pass channel norm": call(4, (8, 16, 8, 8)),
    "row norm that prefetches": norm(27),
}


@pytest.mark.parametrize("name", CALLS)
def test_both_directions_compile_for_sm_61(name, monkeypatch):
    # Inductor may have pointed Triton at torch's own ptxas, which is too new for these cards.
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    for launch in launches(*CALLS[name]):
        compiled = triton_compiler.compile_kernel(launch.signature, target(61))
        assert ".target sm_61" in compiled.asm["ptx"]
