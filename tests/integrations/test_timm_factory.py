"""`register_with_timm` under timm's factory, clip and scaler, against timm's own optimizers."""

import copy
from unittest import mock

import pytest
import torch
from torch.optim import optimizer as torch_optimizer

import fusedopt
from fusedopt.integrations import timm_factory
from fusedopt.ops import sign

timm = pytest.importorskip("timm")
pytest.importorskip("timm.scheduler")
from timm.optim import create_optimizer_v2  # noqa: E402

pytestmark = pytest.mark.cpu_only
SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "momentum": 0.8, "eps": 1e-3, "betas": (0.8, 0.9)}
LIMIT = 0.2


class Sign_Descent(fusedopt.Optimizer):
    @staticmethod
    def rule(grad, *, lr=1e-4):
        return lr * sign(grad)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """Each test registers anew, and leaves timm as it found it."""
    registry = timm.optim._optim_factory.default_registry
    monkeypatch.setattr(registry, "_optimizers", dict(registry._optimizers))
    monkeypatch.setattr(registry, "create_optimizer", registry.create_optimizer)
    monkeypatch.setattr(timm_factory, "_registered", {})
    for module in (timm.utils, timm.utils.cuda):
        monkeypatch.setattr(module, "dispatch_clip_grad", module.dispatch_clip_grad)
    with pytest.raises(ValueError, match="not found"):
        create_optimizer_v2(torch.nn.Linear(1, 1), "fusedopt.adamw")
    fusedopt.register_with_timm(Sign_Descent)
    fusedopt.register_with_timm()


def vit():
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return timm.models.VisionTransformer(num_classes=5, **sizes)


def loss_of(model, step):
    images = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(step))
    return torch.nn.functional.cross_entropy(model(images), torch.arange(4))


def train(model, optimizer, steps=range(3), scaler=None, mode="norm", limit=LIMIT):
    """As timm's train script steps, with two batches to an update. Returns the gradient norms."""
    schedule = timm.scheduler.CosineLRScheduler(optimizer, 9, t_in_epochs=False)
    norms = []
    for step in steps:
        schedule.step_update(step)
        for last in (False, True):
            loss, params = loss_of(model, 2 * step + last), timm.models.model_parameters(model)
            if scaler:
                scaler(loss, optimizer, limit, mode, params, need_update=last)
                continue
            loss.backward()
            if last:
                norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))
                timm.utils.dispatch_clip_grad(params, value=limit, mode=mode)
                optimizer.step()
        optimizer.zero_grad()
    return norms


def no_clip_of_timms():
    refuse = mock.Mock(side_effect=AssertionError("timm made a pass over the gradients"))
    return mock.patch.object(torch.nn.utils, "clip_grad_norm_", refuse)


def assert_same_weights(ours, theirs):
    assert (theirs.head.weight - vit().head.weight).abs().max() > 1e-4
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=5e-6)


NAMES = ["sgd", "momentum", "nesterov", "adam", "adamw", "adadelta", "adagrad", "rmsprop"]
NAMES += ["lamb", "lambc", "lambw", "lion"]


@pytest.mark.parametrize("name", [*NAMES, "lookahead_adamw"])
def test_a_run_follows_timms_optimizer_of_the_same_name(name):
    ours, theirs = vit(), vit()
    options = SETTINGS | {"layer_decay": 0.7}
    steps = range(7 if "lookahead" in name else 3)  # it acts in every sixth step
    norms = train(theirs, create_optimizer_v2(theirs, name, **options), steps)
    prefix, bar, rest = name.rpartition("_")
    optimizer = create_optimizer_v2(ours, f"{prefix}{bar}fusedopt.{rest}", **options)
    with no_clip_of_timms():
        train(ours, optimizer, steps)
    assert_same_weights(ours, theirs)
    assert min(norms) > LIMIT and not torch_optimizer._global_optimizer_pre_hooks
    torch.testing.assert_close(
        getattr(optimizer, "_base_optimizer", optimizer).grad_norm, norms[-1]
    )


@pytest.mark.parametrize("fused", [None, True])
def test_the_scaler_clips_once_and_skips_an_overflow(fused):
    def scaler():
        made = timm.utils.NativeScaler("cpu")
        made._scaler = torch.amp.GradScaler("cpu", init_scale=3e38, backoff_factor=1e-36)
        return made

    ours, theirs, scalers = vit(), vit(), [scaler(), scaler()]
    train(theirs, create_optimizer_v2(theirs, "adamw", **SETTINGS), scaler=scalers[0])
    optimizer = create_optimizer_v2(ours, "fusedopt.adamw", fused=fused, **SETTINGS)
    with no_clip_of_timms(), fusedopt.use_backend("torch"):
        train(ours, optimizer, scaler=scalers[1])
    assert scalers[1].state_dict()["scale"] < 1000 and optimizer.state[ours.head.bias]["step"] == 2
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("mode", ["value", "agc"])
def test_other_kinds_of_clip_stay_timms(mode):
    ours, theirs = vit(), vit()
    for model, name in ((theirs, "adamw"), (ours, "fusedopt.adamw")):
        train(model, create_optimizer_v2(model, name, **SETTINGS), mode=mode, limit=0.01)
    assert_same_weights(ours, theirs)


def test_a_clip_is_not_lost_on_another_optimizer_or_on_more_gradients():
    ours, theirs = vit(), vit()
    unused = create_optimizer_v2(ours, "fusedopt.sgd")
    for model in (ours, theirs):
        train(model, torch.optim.SGD(model.parameters(), 0.1))
    assert_same_weights(ours, theirs)
    unused.step()
    assert unused.max_grad_norm is None and not torch_optimizer._global_optimizer_pre_hooks
    for model, name in ((theirs, "sgd"), (ours, "fusedopt.sgd")):
        train(model, create_optimizer_v2(model.head.parameters(), name, lr=0.1))
    assert_same_weights(ours, theirs)


def test_a_step_with_no_clip_before_it_has_only_its_own_limit():
    model = vit()
    optimizer = create_optimizer_v2(model, "fusedopt.sgd", max_grad_norm=0.5)
    for limit, applied in ((0.1, 0.1), (9.0, 0.5)):
        train(model, optimizer, [0], limit=limit)
        assert optimizer.max_grad_norm == applied
    optimizer.max_grad_norm = None
    optimizer.step()
    assert optimizer.max_grad_norm is None


def test_muon_takes_timms_groups_and_stays_near_timms_run():
    ours, theirs, start = vit(), vit(), vit()
    options = SETTINGS | {"layer_decay": 0.7, "fallback_list": ["blocks.1.mlp.*", "head.*"]}
    train(theirs, source := create_optimizer_v2(theirs, "muon", **options))
    with no_clip_of_timms():
        train(ours, optimizer := create_optimizer_v2(ours, "fusedopt.muon", **options))
    for (name, mine), other, before in zip(
        ours.named_parameters(), theirs.parameters(), start.parameters(), strict=True
    ):
        assert ("momentum_buffer" in optimizer.state[mine]) == source.state[other]["use_muon"], name
        assert (mine - other).norm() < 0.3 * (other - before).norm(), name


def test_muons_adamw_weight_decay_spares_the_no_decay_group():
    options = {"weight_decay": 0.1, "adamw_weight_decay": 0.02}
    groups = create_optimizer_v2(vit(), "fusedopt.muon", **options).param_groups
    decays = {(group.get("use_muon", True), group["weight_decay"]) for group in groups}
    assert decays == {(True, 0.1), (False, 0.02), (False, 0)}


def test_timms_muon_checkpoint_is_refused_with_the_reason():
    train(model := vit(), source := create_optimizer_v2(model, "muon"), [0])
    with pytest.raises(ValueError, match="of timm: its Muon"):
        create_optimizer_v2(model, "fusedopt.muon").load_state_dict(source.state_dict())


def test_muon_with_no_model_goes_by_the_shapes():
    model = vit()
    muon, adamw = create_optimizer_v2(model.named_parameters(), "fusedopt.muon").param_groups
    assert "blocks.0.attn.qkv.weight" in muon["param_names"] and not adamw["use_muon"]
    assert {"pos_embed", "cls_token", "norm.weight"} < set(adamw["param_names"])


@pytest.mark.parametrize("name", ["adamw", "lamb", "lion"])
def test_timms_checkpoint_resumes(name):
    theirs = vit()
    source = create_optimizer_v2(theirs, name, layer_decay=0.7, **SETTINGS)
    train(theirs, source)
    ours = copy.deepcopy(theirs)
    optimizer = create_optimizer_v2(ours, f"fusedopt.{name}", layer_decay=0.5, weight_decay=0.1)
    optimizer.load_state_dict(copy.deepcopy(source.state_dict()))
    train(theirs, source, [3]), train(ours, optimizer, [3])
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("name", ["fusedopt.AdamW", "fusedopt_adamw", "fusedoptadamw"])
def test_every_spelling_gives_our_class_with_our_options_and_the_model(name):
    model = torch.nn.BatchNorm1d(3)
    optimizer = create_optimizer_v2(model, name, ema_decay=0.5, state_dtype="int8", foreach=True)
    assert type(optimizer) is fusedopt.AdamW and "running_mean" in optimizer.ema_state_dict()
    assert optimizer.param_groups[0]["state_dtype"] is torch.int8


def test_the_registry_knows_ours_and_custom_classes_and_nothing_else():
    assert timm.optim.get_optimizer_class("fusedopt.adamw") is fusedopt.AdamW
    assert {f"fusedopt.{n}" for n in (*NAMES, "nag")} < set(timm.optim.list_optimizers("fusedopt*"))
    custom = create_optimizer_v2(vit(), "fusedopt.sign_descent", foreach=True, **SETTINGS)
    assert type(custom) is Sign_Descent and custom.param_groups[1]["weight_decay"] == 0.1
    assert type(create_optimizer_v2(vit(), "adamw")) is torch.optim.AdamW
    with pytest.raises(ValueError, match=r"no optimizer 'fusedopt_nadam'.*fusedopt\.adamw"):
        create_optimizer_v2(vit(), "fusedopt_nadam")
