"""The benchmarks' checks pass for fusedopt, also on the kernels, and fail for a wrong result."""

import pytest
import torch

import fusedopt
from bench import blocks, steps
from bench import test_interfaces as interfaces
from bench import test_options as options
from bench.layers import assert_agree
from tests.fusion.conftest import launched  # noqa: F401
from tests.nn.conftest import kernels  # noqa: F401

SHAPES = "64x80,7"
DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16


@pytest.fixture
def nothing_to_compile(monkeypatch):
    """The check is the subject, and it is the same on every back end."""
    monkeypatch.setattr(steps, "DEVICE", torch.device("cpu"))
    with fusedopt.use_backend("torch"):
        yield


def assert_only_the_right_rate_passes(contest):
    contest.check()
    build = contest.ours

    def mistuned(params):
        optimizer = build(params)
        optimizer.param_groups[0]["lr"] *= factor
        return optimizer

    contest.ours = mistuned
    for factor in (0.8, 0.9, 1.1, 1.2):  # noqa: B007
        with pytest.raises(AssertionError, match=r"off by|times as far"):
            contest.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", steps.EIGHT)
@pytest.mark.usefixtures("nothing_to_compile")
def test_each_optimizer_passes_only_with_the_right_learning_rate(name, dtype):
    contest = steps.Contest(name, SHAPES, steps.ours(name), steps.torch_peers(name), dtype)
    assert_only_the_right_rate_passes(contest)


@pytest.mark.parametrize("name", options.MODES)
@pytest.mark.usefixtures("nothing_to_compile")
def test_each_mode_passes_only_with_the_right_learning_rate(name):
    assert_only_the_right_rate_passes(options.in_mode(name, SHAPES))


@pytest.mark.parametrize("name", steps.WITH_PEERS)
@pytest.mark.usefixtures("nothing_to_compile")
def test_each_step_beside_a_peer_passes_only_with_the_right_learning_rate(name):
    assert_only_the_right_rate_passes(steps.WITH_PEERS[name].contest(name, "64x80,48x16"))


@pytest.mark.parametrize("name", ["clip, EMA", "bf16, clip", "bf16, 8 bits"])
def test_the_default_back_end_passes(name):
    options.in_mode(name, SHAPES).check()


@pytest.mark.usefixtures("nothing_to_compile")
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
    got, exact, baseline = (contender.results() for contender in (ours, *eager))
    assert_agree(got, exact, baseline)
    assert launched
    with pytest.raises(AssertionError):
        assert_agree([result * 1.5 for result in got], exact, baseline)
