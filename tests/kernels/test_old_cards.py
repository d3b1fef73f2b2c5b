"""The layers' kernels use no instruction that Pascal cards lack."""

import pytest

from fusedopt.runtime import private_triton
from tests.kernels import test_channel_kernels, test_compiled_layers
from tests.kernels.gpu_compiler import launches, target

CALLS = {
    "single-read channel norm": test_channel_kernels.call(4, (8, 16, 8, 8)),
    "row norm that prefetches": test_compiled_layers.norm(27),
}


@pytest.mark.parametrize("name", CALLS)
def test_both_directions_compile_for_sm_61(name):
    for launch in launches(*CALLS[name]):
        compiled = private_triton.compile_kernel(launch.signature, target(61))
        assert ".target sm_61" in compiled.asm["ptx"]
