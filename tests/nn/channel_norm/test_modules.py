"""The seven modules, and `apply_channel_norm` on torch's own."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

import fusedopt.nn
from fusedopt.nn.core import references
from fusedopt.nn.functional import apply_channel_norm
from tests.nn import oracle
from tests.nn.channel_norm.cases import in_several_passes
from tests.nn.guarantees import assert_near
from tests.nn.oracle import randn

TRACKED = {"affine": True, "track_running_stats": True}
MODULES = [
    ("BatchNorm1d", (4,), {}, (6, 4)),
    ("BatchNorm1d", (4,), {"momentum": None}, (2, 4, 9)),
    ("BatchNorm2d", (4,), {"affine": False, "momentum": 1, "eps": 0.1}, (2, 4, 3, 3)),
    ("BatchNorm3d", (4,), {"track_running_stats": False}, (2, 4, 3, 1, 3)),
    ("InstanceNorm1d", (4,), TRACKED, (4, 9)),
    ("InstanceNorm2d", (4,), {**TRACKED, "momentum": None}, (2, 4, 3, 3)),
    ("InstanceNorm3d", (4,), {}, (2, 4, 3, 1, 3)),
    ("GroupNorm", (2, 4), {}, (2, 4, 3, 3)),
]
each_module = pytest.mark.parametrize(("name", "arguments", "options", "shape"), MODULES)


def twins(name, *arguments, **options):
    ours, theirs = (getattr(n, name)(*arguments, **options) for n in (fusedopt.nn, nn))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_step_agrees(ours, theirs, x):
    results = [
        oracle.outputs_and_grads(lambda x, *_, norm=norm: norm(x), [x, *norm.parameters()])
        for norm in (ours, theirs)
    ]
    assert_near(*results)
    assert_near(ours.state_dict(), theirs.state_dict())


@each_module
def test_modules_follow_torchs_through_training_and_eval(
    backend, device, name, arguments, options, shape
):
    ours, theirs = twins(name, *arguments, **options, device=device)
    for training in (True, True, False, True):
        x = randn(*shape, device=device, mean=1.0)
        assert_step_agrees(ours.train(training), theirs.train(training), x)


@each_module
def test_modules_pass_for_torchs(name, arguments, options, shape):
    ours, theirs = twins(name, *arguments, **options)
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    assert_step_agrees(pickle.loads(pickle.dumps(ours)), theirs, randn(*shape, device="cpu"))


@each_module
def test_fx_traces_a_model_as_it_does_with_torchs_modules(name, arguments, options, shape):
    ours, theirs = (fx.symbolic_trace(nn.Sequential(n)) for n in twins(name, *arguments, **options))
    assert ours.code == theirs.code
    assert_step_agrees(ours, theirs, randn(*shape, device="cpu"))


@each_module
def test_torchs_modules_can_be_applied_with_fusions(
    backend, device, name, arguments, options, shape
):
    module = twins(name, *arguments, **options, device=device)[1]
    twin, x, residual = copy.deepcopy(module), *torch.randn(2, *shape, device=device)
    got = apply_channel_norm(module, x, residual=residual, activation="relu")
    assert_near(got, F.relu(twin(x) + residual))
    assert_near(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize("momentum", [0.2, None])
@pytest.mark.parametrize("shape", [(3, 56, 5), (130, 7, 3), (2, 4, 150)], ids=str)
def test_short_maps_update_each_buffer_once(kernels, device, shape, momentum):
    """A program has many maps; a row repeats the channels; a map spans programs."""
    ours, theirs = twins("BatchNorm1d", shape[1], momentum=momentum, device=device)
    with in_several_passes(2):
        for _ in range(2):
            assert_step_agrees(ours, theirs, randn(*shape, device=device, mean=1.0))


@pytest.mark.parametrize("momentum", [0.2, None])
def test_many_merging_programs_count_a_batch_once(kernels, device, momentum):
    ours, theirs = twins("BatchNorm1d", 300, momentum=momentum, device=device)
    with in_several_passes():
        for _ in range(3):
            assert_step_agrees(ours, theirs, randn(9, 300, device=device))


@pytest.mark.parametrize("mean", [0.0, 20.0])
@pytest.mark.parametrize("momentum", [0.2, None])
@pytest.mark.parametrize("shape", [(6, 4), (2, 4, 9)])
def test_a_checkpoints_recomputation_is_tracked_as_in_torch(backend, device, shape, momentum, mean):
    ours, theirs = twins("BatchNorm1d", 4, momentum=momentum, device=device)
    for x in randn(2, *shape, device=device, mean=mean).detach():
        for norm in ours, theirs:
            checkpoint(norm, x, use_reentrant=False).sum().backward()
    assert_near(ours.state_dict(), theirs.state_dict())


def without_early_stop(function, x):
    with checkpointing.set_checkpoint_early_stop(False):
        return checkpoint(function, x, use_reentrant=False)


def selective(function, x):
    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, [])
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "no early stop": without_early_stop,
    "selective": selective,
}
# What follows the norm: fused, and by torch.
ENDINGS = {
    "nothing": (apply_channel_norm, lambda y: y),
    "a layer that saves": (lambda norm, x: norm(x).sin(), torch.sin),
    "a fused add": (lambda norm, x: apply_channel_norm(norm, x, residual=x), lambda y: y + 1),
    "a fused relu": (functools.partial(apply_channel_norm, activation="relu"), F.relu),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("name", ["BatchNorm1d", "InstanceNorm1d"])
def test_each_kind_of_checkpoint_advances_the_buffers_as_in_torch(backend, device, name, kind):
    for ending, (fused, after) in ENDINGS.items():
        ours, theirs = twins(name, 4, **TRACKED, device=device)
        x = randn(2, 4, 9, device=device, mean=1.0)
        for region in functools.partial(fused, ours), lambda x: after(theirs(x)):  # noqa: B023
            CHECKPOINTS[kind](region, x).sum().backward()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), msg=ending)


def test_settings_changed_between_calls_are_followed(backend, device):
    ours, theirs = twins("BatchNorm1d", 4, device=device)
    changes = [{"momentum": 0.5}, {"track_running_stats": False}, {"training": False}]
    for change in [{}, *changes, {"running_mean": None, "running_var": None}]:
        for name, value in change.items():
            setattr(ours, name, value)
            setattr(theirs, name, value)
        assert_step_agrees(ours, theirs, randn(6, 4, device=device))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("BatchNorm2d", (2, 4, 3)),
        ("BatchNorm1d", (1, 4)),
        ("BatchNorm1d", (3, 5)),
        ("InstanceNorm2d", (4, 3)),
        ("InstanceNorm1d", (2, 5, 3)),
    ],
)
def test_bad_input_raises_what_torch_raises_and_is_not_counted(backend, device, name, shape):
    ours, theirs = twins(name, 4, **TRACKED, device=device)
    before = copy.deepcopy(ours.state_dict())
    oracle.assert_raises_like(ours, theirs, randn(*shape, device=device))
    oracle.assert_same_bits(ours.state_dict(), before)


@each_module
def test_torch_may_drop_its_private_rank_checks(monkeypatch, name, arguments, options, shape):
    ours, theirs = twins(name, *arguments, **options)
    x = torch.randn(shape)
    wanted = theirs(x)
    for cls in type(theirs).__mro__:
        for method in {"_check_input_dim", "_get_no_batch_dim"} & vars(cls).keys():
            monkeypatch.delattr(cls, method)
    assert_near(ours(x), wanted)
    if name != "GroupNorm":
        with pytest.raises(ValueError, match=r"expected .*D input \(got 6D input\)"):
            ours(torch.randn(2, 4, 2, 2, 2, 2))


def test_a_subclass_may_lift_the_rank_check():
    class AnyRank(fusedopt.nn.BatchNorm1d):
        def _check_input_dim(self, input):
            pass

    x = torch.randn(2, 4, 3, 3)
    assert_near(AnyRank(4)(x), nn.BatchNorm2d(4)(x))


def test_an_unused_feature_count_only_warns():
    with pytest.warns(UserWarning, match="does not match num_features"):
        assert fusedopt.nn.InstanceNorm1d(3)(torch.randn(2, 4, 5)).shape == (2, 4, 5)


@pytest.mark.parametrize("module", [nn.SyncBatchNorm(4), nn.LayerNorm(4)])
def test_other_norms_are_refused(module):
    with pytest.raises(TypeError, match="expected a BatchNorm"):
        apply_channel_norm(module, torch.randn(3, 4))


@pytest.mark.parametrize("name", ["BatchNorm2d", "InstanceNorm2d", "GroupNorm"])
def test_autocast_gives_torchs_dtype(kernels, device, name):
    ours, theirs = twins(name, *((2, 4) if name == "GroupNorm" else (4,)), device=device)
    x = randn(2, 4, 3, 3, device=device, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        got, dtype = ours(x), theirs(x).dtype
    torch.testing.assert_close(got, theirs(x.float()).to(dtype), rtol=2**-7, atol=1e-4)


def test_a_gpus_autocast_makes_a_group_norm_fp32(kernels, device):
    x = randn(2, 4, 9, device=device, dtype=torch.bfloat16)
    ours, theirs = twins("GroupNorm", 2, 4, device=device)
    with mock.patch.object(references, "autocasting", return_value=True):
        assert_near(ours(x), theirs(x.float()))


@pytest.mark.parametrize(
    ("name", "momentum", "checkpointed"),
    [("BatchNorm2d", 0.1, True), ("BatchNorm2d", None, False), ("InstanceNorm2d", 0.1, True)],
)
def test_a_compiled_module_updates_its_buffers_once(kernels, device, name, momentum, checkpointed):
    torch.compiler.reset()
    ours, theirs = twins(name, 4, momentum=momentum, **TRACKED, device=device)

    @torch.compile(fullgraph=True, backend="aot_eager_decomp_partition")
    def compiled(x):
        return checkpoint(ours, x, use_reentrant=False) if checkpointed else ours(x)

    for _ in range(2):
        x = randn(2, 4, 3, 3, device=device)
        assert_near(*(oracle.outputs_and_grads(norm, [x]) for norm in (compiled, theirs)))
        assert_near(ours.state_dict(), theirs.state_dict())
