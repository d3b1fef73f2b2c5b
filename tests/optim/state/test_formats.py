"""Stochastic rounding, master weights and 8-bit moments."""

import pytest
import torch

import fusedopt
from fusedopt.optim import rules
from fusedopt.optim.state import layouts
from tests.optim import harness as h
from tests.optim.conftest import running_on

each_of_eight = pytest.mark.parametrize("name", h.EIGHT)
INT8 = {"state_dtype": torch.int8}


def constant(value, size=8192, dtype=torch.bfloat16):
    return torch.nn.Parameter(torch.full((size,), value, dtype=dtype, device=h.DEVICE))


@pytest.mark.parametrize(
    ("dtype", "start", "gap"),
    [
        *((torch.bfloat16, sign, sign * 2**-7) for sign in (1, -1)),
        *((torch.float16, sign, sign * 2**-10) for sign in (1, -1)),
        *((torch.float16, start, -(2**-24)) for start in (0, 2**-14, 3 * 2**-24)),  # subnormal
        (torch.float16, 65472, 32),
    ],
    ids=str,
)
def test_stochastic_rounding_is_unbiased_and_independent(backend, dtype, start, gap):
    params = [constant(start, dtype=dtype) for _ in range(2)]
    optimizer, moved = fusedopt.SGD(params, lr=0.25), []
    for _ in range(2):
        for param in params:
            param.data.fill_(start)
            param.grad = torch.full_like(param, -gap)  # to the next number
        optimizer.step()
        assert set(torch.cat(params).tolist()) == {start, start + gap}
        moved += [(param != start).double() for param in params]
    moved = torch.stack([*moved, moved[0].roll(1)])
    error = 4 / 8192**0.5  # four standard errors
    assert (moved.mean(1) - 0.25).abs().max() < error * (0.25 * 0.75) ** 0.5
    assert (moved.corrcoef().cpu() - torch.eye(5)).abs().max() < error


@pytest.mark.parametrize(("rounding", "share"), [("stochastic", 1), ("nearest", 0)])
def test_updates_far_below_one_bf16_step_add_up(rounding, share):
    weight = constant(1.5)
    weight.grad, optimizer = (
        torch.ones_like(weight),
        fusedopt.SGD([weight], 2e-5, rounding=rounding),
    )
    for _ in range(1000):
        optimizer.step()
    assert (1.5 - weight.double().mean().item()) / 0.02 == pytest.approx(share, abs=0.03)


def test_fp16_keeps_every_number_and_overflows_only_where_nearest_rounding_does(backend):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=h.DEVICE).view(torch.float16)
    weight, largest = every.clone(), constant(65504, 64, torch.float16).detach()
    weight.grad, largest.grad = torch.zeros_like(weight), torch.full_like(largest, -15)
    largest.grad[32:] = -16
    fusedopt.SGD([weight, largest], lr=1.0).step()
    h.assert_identical(weight, every)
    assert largest.tolist() == [65504] * 32 + [torch.inf] * 32


@pytest.mark.parametrize("cause", ["new optimizers", "a count of 2^24", "a count of 2^25"])
def test_noise_does_not_repeat(cause):
    """Repeated noise would move a few weights in every step, and the others never."""
    weight = constant(1.5, 2048)
    optimizer, weight.grad = fusedopt.SGD([weight], lr=2**-10), torch.ones_like(weight)
    if cause != "new optimizers":
        optimizer.state[weight]["step"] = torch.tensor(2.0 ** int(cause[-2:]) - 2)
    for _ in range(64):
        if cause == "new optimizers":
            optimizer = fusedopt.SGD([weight], lr=2**-10)
            weight.grad = (0.5 + torch.rand(2048)).to(weight)
        optimizer.step()
    independent = 2**-7 * (64 * 1 / 8 * 7 / 8) ** 0.5
    error = (weight.double() - (1.5 - 64 * 2**-10)).square().mean().sqrt()
    assert error.item() == pytest.approx(independent, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_all_back_ends_draw_the_same_noise(dtype):
    results = []
    for name in ("torch", "torch-device-scalars", "cpp", "triton", "cuda"):
        with running_on(name):
            params = h.parameters([(5,), (4, 3, 20, 20)], dtype)
            params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
            h.train(fusedopt.SGD(params, lr=2**-6))  # a power of two: the product is exact
            results.append([param.cpu() for param in params])
    for other in results[1:]:
        h.assert_identical(other, results[0])


def test_nearest_rounding_is_torchs(backend):
    (weight,) = params = h.parameters([(3000,)], torch.bfloat16)
    before = weight.detach().float()
    h.train(fusedopt.SGD(params, lr=2**-5, rounding="nearest"), steps=[0])
    assert torch.equal(weight, (before - weight.grad.float() / 32).bfloat16())


@each_of_eight
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_master_weights_are_an_fp32_copy_bit_for_bit(backend, name, dtype):
    options = {"max_weight_norm": 30.0, "ema_decay": 0.9} if name == "AdamW" else {}
    params = h.parameters(dtype=dtype)
    optimizer = h.ours(name, params, master_weights=True, **options)
    full = h.ours(name, h.copies(params, torch.float32), **options)
    h.train(optimizer, full)
    h.assert_identical([optimizer.master_weight(p) for p in params], h.held(full))
    got = h.snapshot(optimizer)
    for key, value in h.snapshot(full).items():
        if key.endswith("weight"):
            torch.testing.assert_close(
                got[key].float(), value, rtol=torch.finfo(dtype).eps / 2, atol=2**-25
            )
        else:
            h.assert_identical(got[key], value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_weights_written_by_the_user_win_over_the_master(backend, dtype, value):
    (weight,) = params = h.parameters([(64,)], dtype)
    optimizer = fusedopt.SGD(params, lr=0.01, master_weights=True)
    h.train(optimizer)
    weight.data.fill_(value), weight.grad.zero_()
    optimizer.step()
    assert (weight == value).all()


@pytest.mark.parametrize(
    ("name", "options"), [h.VARIANTS[v] for v in (*h.EIGHT, "RMSprop-centered", "Adam-amsgrad")]
)
def test_8_bit_state_stays_near_fp32_with_every_option(backend, name, options):
    options = options | {"max_grad_norm": 50.0, "ema_decay": 0.5, "l1_decay": 0.01}
    coded, full = (h.ours(name, h.parameters(h.CODED_SHAPES), **options, **s) for s in (INT8, {}))
    start = h.held(full)[0].detach().clone()
    h.train(coded, full)
    (got, small), (wanted, small_wanted) = h.held(coded), h.held(full)
    # One rounding of the coarsest code is 1/16 at most.
    assert (got - wanted).norm() < (wanted - start).norm() / 16
    assert torch.equal(small, small_wanted)
    exported = coded.export_state_dict()["state"].get(0, {})
    for key, value in exported.items():
        assert (value - full.state[wanted][key].to(value.device)).norm() <= value.norm() / 8, key


def hostile_gradients(steps):
    """Blocks with an outlier, a spike, rare rows, tiny values and a sudden drop."""
    size = torch.randn(5, 128, 32).mul(0.5).exp() * 1e-3
    size[0, :, 0] *= 1e4
    size[3] *= 1e-9
    for step in range(steps):
        grad = torch.randn_like(size) * size
        grad[1, :, 0] *= 1e4 if step == 50 else 1
        grad[2] *= (torch.rand(256, 1) < 0.02).expand(-1, 16).reshape(128, 32)
        grad[4] *= 0.01 if step > 50 else 1
        yield grad.to(h.DEVICE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"betas": (0.9, 0.999), "eps": 1e-16}),
        ("RMSprop", {"alpha": 0.99, "eps": 1e-16, "centered": True, "momentum": 0.9}),
        ("Adagrad", {"eps": 1e-16, "initial_accumulator_value": 0, "lr_decay": 0}),
        ("Adadelta", {"eps": 1e-6}),
        ("Momentum", {}),
    ],
)
def test_no_8_bit_step_explodes_on_hostile_gradients(name, options):
    weights = [torch.zeros(5, 128, 32, device=h.DEVICE) for _ in range(2)]
    both = [h.ours(name, [w], **options, **s) for w, s in zip(weights, (INT8, {}), strict=True)]
    steps = []
    for grad in hostile_gradients(300):
        for weight, optimizer in zip(weights, both, strict=True):
            weight.zero_().grad = grad
            optimizer.step()
        steps.append(torch.stack(weights)[..., 1:].flatten(2))  # the outliers' neighbours
    coded, full = torch.stack(steps, 2).flatten(2).double()
    assert (coded.abs().amax(1) < 2 * full.abs().amax(1)).all()
    assert ((coded - full).norm(dim=1) < 0.3 * full.norm(dim=1)).all()


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8], ids=str)
def test_centered_rmsprop_survives_a_constant_gradient_in_narrow_state(state_dtype):
    weight = constant(0.0, dtype=torch.float32)
    optimizer = fusedopt.RMSprop([weight], 1.0, alpha=0.9, centered=True, state_dtype=state_dtype)
    weight.grad = torch.rand_like(weight) + 0.1
    for _ in range(150):
        weight.data.zero_()
        optimizer.step()
        assert weight.abs().max() < 15


@pytest.mark.parametrize("name", ["Momentum", "Adam"])
def test_a_nan_spares_the_rest_of_its_block(backend, name):
    (weight,) = params = h.parameters([(4096,)])
    coded, full = h.ours(name, params, **INT8), h.ours(name, h.copies(params))
    for seed in range(2):
        h.give_gradients(seed, coded, full)
        weight.grad[5] = torch.nan
        coded.step(), full.step()
    assert weight.isnan().nonzero().flatten().tolist() == [5]
    assert (weight - h.held(full)[0]).nan_to_num()[:32].abs().max() < 0.02


@pytest.mark.parametrize("name", ["Adagrad", "Adadelta", "RMSprop", "Adam"])
@pytest.mark.parametrize("eps", [1e-30, 1e-39])
def test_8_bit_state_takes_subnormal_squares(backend, name, eps):
    """Each block has one size of gradient, whose square may be subnormal, and some zeros."""
    options = {"eps": eps} | ({"initial_accumulator_value": 0} if name == "Adagrad" else {})
    # These change nothing here, and make it the program that an earlier test has compiled.
    extras = {"max_grad_norm": 50.0, "ema_decay": 0.5, "l1_decay": 1e-44, **INT8}
    coded = h.ours(name, [constant(0.0, 4096, torch.float32)], **options, **extras)
    exact = h.theirs(name, [constant(0.0, 4096, torch.float64)], **options)
    grad = torch.logspace(-21, -17, 128, device=h.DEVICE).repeat_interleave(32)
    grad[::5] = 0
    for size in (1, 1, 0):
        for optimizer in (coded, exact):
            (weight,) = h.held(optimizer)
            weight.grad = size * grad.to(weight)
            optimizer.step()
    got, wanted = (h.held(optimizer)[0].detach().double() for optimizer in (coded, exact))
    assert (got.abs() <= 1.25 * wanted.abs() + wanted.abs().max() / 20).all()
    torch.testing.assert_close(got[-1024:], wanted[-1024:], rtol=0.25, atol=0)


def test_squares_are_never_rounded_to_zero_and_zero_is_exact():
    (param,) = h.parameters([(4096,)])
    values = torch.logspace(-37, 37, 32, device=h.DEVICE).repeat(128)
    values[1::2] = 0
    (format,) = layouts.storage_for(rules.ADAGRAD, INT8, param).moments
    decoded = layouts.decoded(format, layouts.encoded({format: values}, param), param)
    assert (decoded >= values * 0.87).all() and torch.equal(decoded == 0, values == 0)


def test_bf16_adamw_with_8_bit_state_takes_6_125_bytes_a_parameter():
    (weight,) = params = h.parameters([(256, 256)], torch.bfloat16)
    optimizer = fusedopt.AdamW(params, **INT8)
    h.train(optimizer, steps=[0])
    held = [weight, weight.grad, *optimizer.state[weight].values()]
    assert sum(tensor.nbytes for tensor in held) == 6.125 * weight.numel() + 4
