"""The benchmarks' checks pass for fusedopt, also on the kernels, and fail for a wrong result."""

import pytest

from bench import blocks, steps
from bench import test_interfaces as interfaces
from bench import test_options as options
from bench.layers import assert_agree
from tests.fusion.conftest import launched  # noqa: F401
from tests.nn.conftest import kernels  # noqa: F401

SHAPES = "64x80,7"


@pytest.mark.parametrize("name", options.MODES)
def test_every_mode_passes_its_check(name):
    options.in_mode(name, SHAPES).check()


@pytest.mark.parametrize("name", ["clip", "bf16, clip", "L1", "L1, proximal", "max-norm"])
def test_a_missing_option_fails_the_check(name):
    contest = options.in_mode(name, "64x800,7")
    contest.ours = steps.ours("AdamW")
    with pytest.raises(AssertionError):
        contest.check()


@pytest.mark.parametrize("interface", ["functional", "fuse"])
@pytest.mark.parametrize("kind", blocks.BLOCKS, ids=lambda kind: kind.__name__)
@pytest.mark.usefixtures("kernels")
def test_every_block_reaches_a_kernel_and_passes_its_check(kind, interface, launched):  # noqa: F811
    shape, layout = ((2, 32, 4, 4), "channels_last") if kind.images else ((6, 16), "contiguous")
    ours = interfaces.Contender(kind, shape, layout, interfaces.INTERFACES[interface])
    eager = [interfaces.Contender(kind, shape, layout, interfaces.EAGER, w) for w in (True, False)]
    got, exact, rival = (contender.results() for contender in (ours, *eager))
    assert_agree(got, exact, rival)
    assert launched
    with pytest.raises(AssertionError):
        assert_agree([result * 1.5 for result in got], exact, rival)
