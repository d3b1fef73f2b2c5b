"""Each option equals its unfused equivalent in torch, alone and with all the others."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fusedopt
from tests.optim import harness as h

each_of_eight = pytest.mark.parametrize("name", h.EIGHT)
EVERYTHING = {"max_grad_norm": 5.0, "l1_decay": 0.05, "max_weight_norm": 1.5, "ema_decay": 0.7}


def unfused_step(
    reference,
    average,
    max_grad_norm=None,
    l1_decay=0,
    l1_proximal=False,
    max_weight_norm=None,
    ema_decay=None,
):
    params, group = h.held(reference), reference.param_groups[0]
    norm = clip_grad_norm_(params, max_grad_norm) if max_grad_norm else None
    with torch.no_grad():
        for param in params:
            param.grad += (not l1_proximal) * l1_decay * param.sign() * (-1) ** group["maximize"]
        reference.step()
        for param in params:
            if l1_proximal:
                param.copy_(torch.nn.functional.softshrink(param, group["lr"] * l1_decay))
            if max_weight_norm and param.numel():
                units = param if param.dim() > 1 else param.view(1, -1)
                units.renorm_(2, 0, max_weight_norm)
    average.update_parameters(torch.nn.ParameterList(params))
    return norm


def check_against_unfused(name, extras, shapes=h.SHAPES, prepare=lambda params: None, **options):
    optimizer, reference = h.pair(name, shapes, extras=extras, **options)
    prepare(h.held(optimizer))
    model = torch.nn.ParameterList(h.held(reference))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(extras.get("ema_decay", 0)))
    average.update_parameters(model)
    for seed in range(3):
        h.give_gradients(seed, optimizer, reference, scale=[1, 0.01, 1][seed])
        optimizer.step()
        norm = unfused_step(reference, average, **extras)
        if norm is not None:
            h.assert_near({"norm": optimizer.grad_norm}, {"norm": norm}, roundings=4)
    got, wanted = h.snapshot(optimizer), h.snapshot(reference)
    if "ema_decay" in extras:
        wanted |= {f"{i}.ema": param.detach() for i, param in enumerate(average.parameters())}
        wanted |= {key: torch.tensor(3.0) for key in got if key.endswith("step")}
    h.assert_near(got, wanted)


@pytest.mark.parametrize("option", EVERYTHING)
def test_one_option_alone(backend, option):
    check_against_unfused("AdamW", {option: EVERYTHING[option]})


@each_of_eight
@pytest.mark.parametrize("proximal", [False, True])
def test_all_options_together(backend, name, proximal):
    extras = EVERYTHING | {"l1_proximal": proximal}
    check_against_unfused(name, extras, maximize=not proximal, weight_decay=0.1)


def test_units_are_found_in_any_layout(backend):
    def permute(params):
        params[0].data = params[0].data.t().contiguous().t()
        params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)

    check_against_unfused("SGD", {"max_weight_norm": 2.0}, [(3, 700), (4, 3, 2, 2)], permute)


def test_each_group_has_its_own_max_norm_also_as_a_tensor(backend):
    params = h.parameters([(3, 700), (5, 33), (40,), (2, 9)])
    limits = 2.0, torch.tensor([3.0], device=h.DEVICE)
    groups = [{"params": params[i::2], "max_weight_norm": limits[i]} for i in range(2)]
    optimizer, skipped = fusedopt.SGD(groups, lr=1e-3), params[3].detach().mul_(9)
    h.train(optimizer, steps=[0])
    before = skipped.mul_(9).clone()
    params[3].grad = None
    optimizer.step()
    norms = torch.cat([torch.atleast_2d(p.detach()).norm(dim=1) for p in params[:3]])
    assert norms.tolist() == pytest.approx([2] * 3 + [3] * 5 + [2], rel=1e-3)
    h.assert_identical(skipped, before)


def test_the_norm_spans_groups_dtypes_and_layouts(backend):
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64
    params = [h.parameters([(130, 131)], dtype)[0] for dtype in dtypes] + h.parameters(
        [(4, 5), (2,)]
    )
    optimizer = fusedopt.SGD([{"params": [p]} for p in params], lr=0.0, max_grad_norm=1.0)
    h.train(optimizer, steps=[0])
    params[-2].grad, params[-1].grad = params[-2].grad.t().contiguous().t(), None
    optimizer.step()
    first = optimizer.grad_norm
    exact = torch.cat([p.grad.double().flatten() for p in params[:-1]]).norm()
    h.assert_near({"norm": first}, {"norm": exact}, roundings=4)
    optimizer.step()
    assert optimizer.grad_norm == first and optimizer.grad_norm.device == h.DEVICE
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.grad_norm == 0 and first != 0


@pytest.mark.filterwarnings("ignore:the optimizer skipped")
@pytest.mark.parametrize("name", ["Momentum", "Adam"])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_non_finite_norm_skips_the_step_and_is_counted(backend, name, bad):
    skipping, plain = (h.ours(name, h.parameters(), **EVERYTHING) for _ in range(2))
    for seed in range(2):
        h.give_gradients(9, skipping)
        h.held(skipping)[1].grad[0, 0] = bad
        skipping.step()
        assert skipping.skipped_steps == seed + 1 and not skipping.grad_norm.isfinite()
        h.train(skipping, plain, steps=[seed])
    h.assert_identical(h.snapshot(skipping), h.snapshot(plain))


def test_the_limit_can_change_between_steps(walker):
    optimizer, reference = h.pair("SGD")
    for seed, limit in enumerate([None, 2.0, 0.5, None]):
        optimizer.max_grad_norm = limit
        h.give_gradients(seed, optimizer, reference)
        clip_grad_norm_(h.held(reference), limit or torch.inf)
        optimizer.step(), reference.step()
    h.assert_follows(optimizer, reference)


def test_clipping_follows_unscaling_even_at_a_huge_scale(backend):
    optimizer, reference = h.pair("AdamW", extras={"fused": True, "max_grad_norm": 1.0})
    scaler = torch.amp.GradScaler(h.DEVICE.type, init_scale=2.0**100)
    for seed in range(3):
        h.give_gradients(seed, optimizer, reference)
        for param in h.held(optimizer):
            param.grad = scaler.scale(param.grad) * (torch.inf if seed == 1 else 1)
        scaler.step(optimizer), scaler.update()
        if seed != 1:
            clip_grad_norm_(h.held(reference), 1.0)
            reference.step()
    h.assert_follows(optimizer, reference)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_penalties_reach_their_closed_form_minima(walker, penalty):
    curvature = torch.linspace(0.5, 2, 30, device=h.DEVICE)
    best = torch.linspace(-1, 1, 30, device=h.DEVICE)
    (weight,) = params = h.parameters([(30,)])
    options = {"weight_decay": 0.4} if penalty == "l2" else {"l1_decay": 0.4, "l1_proximal": True}
    optimizer = fusedopt.SGD(params, lr=0.5, **options)
    for _ in range(70):
        weight.grad = curvature * (weight.detach() - best)
        optimizer.step()
    wanted = curvature / (curvature + 0.4) * best
    if penalty == "l1":
        wanted = best.sign() * (best.abs() - 0.4 / curvature).clamp(min=0)
        assert torch.equal(weight == 0, wanted == 0) and (wanted == 0).sum() > 5
    torch.testing.assert_close(weight.detach(), wanted, rtol=0, atol=1e-6)


def test_zero_lr_does_not_project(walker):
    params = h.parameters()
    before = h.copies(params)
    h.train(fusedopt.SGD(params, lr=0.0, max_weight_norm=0.1))
    h.assert_identical(params, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ema_weights_are_swapped_in_and_out_exactly(dtype):
    params = h.parameters(dtype=dtype)
    optimizer = h.ours("Adam", params, ema_decay=0.5)
    h.train(optimizer)
    before = h.snapshot(optimizer)
    with pytest.raises(RuntimeError, match="would be lost"), optimizer.ema_weights():
        h.assert_identical(params, [optimizer.state[p]["ema"].to(dtype) for p in params])
        optimizer.step()
    h.assert_identical(h.snapshot(optimizer), before)
    optimizer.step()
    with pytest.raises(RuntimeError, match="keeps no average"), h.ours("SGD", params).ema_weights():
        pass


def test_weights_loaded_after_the_optimizer_was_built_start_the_average(walker):
    (weight,) = params = h.parameters([(5,)])
    optimizer = h.ours("Adagrad", params, ema_decay=0.75)
    weight.data.fill_(8)
    with optimizer.ema_weights():
        assert (weight == 8).all()
    h.train(optimizer, steps=[0])
    h.assert_near({"ema": optimizer.state[weight]["ema"]}, {"ema": 6 + weight.detach() / 4})


@pytest.mark.parametrize("build", [h.ours, h.theirs])
def test_weight_noise_is_taken_back_exactly_even_after_an_error(build):
    (weight,) = params = h.parameters([(20000,)], torch.bfloat16)
    before = h.copies(params)
    with pytest.raises(RuntimeError, match="would be lost"), fusedopt.weight_noise(params * 2, 0.5):
        assert (weight.float() - before[0]).std().item() == pytest.approx(0.5, rel=0.03)
        h.train(build("SGD", h.parameters()))  # other weights may be stepped
        h.train(build("SGD", params))
    h.assert_identical(params, before)
    with pytest.raises(ValueError, match="Invalid std"), fusedopt.weight_noise(params, -1):
        pass


def test_weight_noise_spares_quantized_codes():
    codes, weight = torch.ones(3, dtype=torch.uint8), torch.zeros(3)
    with fusedopt.weight_noise([codes, weight], 1.0):
        assert (codes == 1).all() and (weight != 0).all()
