"""The eight optimizers compute what torch.optim computes in float64."""

import copy
import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedopt
from tests.optim import harness as h

each_variant = pytest.mark.parametrize(("name", "options"), h.VARIANTS.values(), ids=h.VARIANTS)
each_of_eight = pytest.mark.parametrize("name", h.EIGHT)


@each_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_full_precision_follows_torch(backend, name, options, dtype):
    optimizer, reference = h.pair(name, dtype=dtype, **options)
    h.train(optimizer, reference)
    h.assert_follows(optimizer, reference)
    assert {entry.backend for entry in optimizer.explain()} == {backend}


@each_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_16_bit_step_is_the_exact_step_rounded_once(backend, name, options, dtype):
    optimizer, reference = h.pair(name, dtype=dtype, **options)
    moments = torch.bfloat16 if dtype is torch.bfloat16 else torch.float32
    for seed in range(2):
        reference.load_state_dict(copy.deepcopy(optimizer.export_state_dict()))
        for exact, param in zip(h.held(reference), h.held(optimizer), strict=True):
            exact.data.copy_(param)
        h.train(optimizer, reference, steps=[seed])
        got = h.snapshot(optimizer)
        for key, exact in h.snapshot(reference).items():
            assert got[key].dtype is moments or key.endswith(("weight", "step"))
            # Either neighbour of the exact value, give or take fp32 arithmetic on values up to 10.
            neighbour = torch.finfo(got[key].dtype).eps
            torch.testing.assert_close(got[key].double(), exact.double(), rtol=neighbour, atol=2e-6)


@each_of_eight
def test_dtypes_mix_in_one_group(backend, name):
    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.float16
    params = [h.parameters([(40,)], dtype)[0] for dtype in dtypes]
    optimizer, reference = h.ours(name, params), h.theirs(name, h.copies(params, torch.float64))
    h.train(optimizer, reference, steps=range(2))
    weights = [dict(enumerate(p.detach() for p in h.held(o))) for o in (optimizer, reference)]
    h.assert_near(*weights, roundings=3)


@pytest.mark.parametrize("name", ["Adagrad", "RMSprop", "Adam"])
def test_eps_inside_sqrt_gives_the_textbook_forms(backend, name):
    (weight,) = params = h.parameters([(50,)], torch.float64)
    expected, m, v = weight.detach().clone(), 0, 0
    defaults = {"lr_decay": 0, "initial_accumulator_value": 0} if name == "Adagrad" else {}
    optimizer = h.ours(name, params, lr=0.1, eps=0.5, eps_inside_sqrt=True, **defaults)
    for t in (1, 2, 3):
        h.train(optimizer, steps=[t])
        g = weight.grad
        if name == "Adam":
            m, v = 0.8 * m + 0.2 * g, 0.95 * v + 0.05 * g**2
            expected -= 0.1 * (1 - 0.95**t) ** 0.5 / (1 - 0.8**t) * m / (v + 0.5).sqrt()
        else:
            v = v + g**2 if name == "Adagrad" else 0.9 * v + 0.1 * g**2
            expected -= 0.1 * g / (v + 0.5).sqrt()
    h.assert_near({"w": weight.detach()}, {"w": expected})


@pytest.mark.parametrize("name", ["Momentum", "Adagrad", "Adadelta", "RMSprop"])
def test_decoupled_decay_shrinks_the_weight_and_spares_the_moments(backend, name):
    extras = {"decoupled_weight_decay": True, "weight_decay": 0.3}
    optimizer, reference = h.pair(name, extras=extras)
    for seed in range(3):
        for param in h.held(reference):
            param.data *= 1 - 0.3 * h.EIGHT[name]["lr"]
        h.train(optimizer, reference, steps=[seed])
    h.assert_follows(optimizer, reference)


@pytest.mark.parametrize("on_host", [True, False])
def test_tensor_hyperparameters_are_read_at_every_step(backend, on_host):
    numbers = torch.tensor([0.05, 0.75, 0.875], device="cpu" if on_host else h.DEVICE)
    optimizer, reference = h.pair("Adam")
    optimizer.param_groups[0].update(lr=numbers[:1], betas=(numbers[1], numbers[2]))
    for seed in range(3):
        numbers *= 0.9
        reference.param_groups[0].update(lr=numbers[0].item(), betas=numbers[1:].tolist())
        h.train(optimizer, reference, steps=[seed])
    h.assert_follows(optimizer, reference)


@each_of_eight
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_with_zero_lr_and_zero_gradients_moves_nothing(backend, name, dtype):
    params = h.parameters(dtype=dtype)
    optimizer, before = h.ours(name, params, lr=0.0), h.copies(params)
    h.give_gradients(0, optimizer, scale=0)
    optimizer.step()
    h.assert_identical(params, before)
    assert not any(value.isnan().any() for value in h.snapshot(optimizer).values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("extras", [{}, {"rounding": "nearest"}, {"master_weights": True}], ids=str)
def test_a_gpu_nan_stays_nan_and_stays_in_its_element(backend, dtype, extras):
    (weight,) = params = h.parameters([(40,)], dtype)
    optimizer = h.ours("Adam", params, amsgrad=True, weight_decay=0.1, **extras)
    weight.grad_dtype = torch.float32
    for _ in range(2):  # a maximum must keep it too, once the gradient is finite again
        weight.grad = torch.ones(40, device=h.DEVICE)
        if not optimizer.state:
            weight.grad.view(torch.int32)[3:5] = torch.tensor([0x7FFFFFFF, -1])
        optimizer.step()
    for key, value in h.snapshot(optimizer).items():
        if value.dim() and value.is_floating_point():
            assert value.isnan().nonzero().flatten().tolist() == [3, 4], key


@st.composite
def layouts(draw, shape):
    """Builds a view of this shape with any order of dimensions, gaps and offset."""
    order = draw(st.permutations(range(len(shape))))
    gap, offset = draw(st.sampled_from([1, 1, 2])), draw(st.sampled_from([0, 0, 1, 4, 7]))
    strides, step = [0] * len(shape), gap
    for dim in order:
        strides[dim], step = step, step * max(1, shape[dim])
    return lambda: torch.randn(offset + step + 5).to(h.DEVICE).as_strided(shape, strides, offset)


@settings(max_examples=12)
@given(data=st.data(), name=st.sampled_from(["NAG", "AdamW"]))
def test_any_shapes_strides_and_offsets(backend, data, name):
    shape = st.lists(st.sampled_from([0, 1, 2, 3, 33, 64]), max_size=3).filter(
        lambda sizes: torch.Size(sizes).numel() < 5000
    )
    shapes = data.draw(st.lists(shape, min_size=1, max_size=3))
    makers = [data.draw(layouts(shape)) for shape in shapes]
    views = [make() for make in makers]
    bases = [view._base.clone() for view in views]
    params = [torch.nn.Parameter(view) for view in views]
    optimizer, reference = h.ours(name, params), h.theirs(name, h.copies(params, torch.float64))
    for _ in range(2):
        for param, exact, make in zip(params, h.held(reference), makers, strict=True):
            param.grad = data.draw(st.just(make) | layouts(param.shape))()
            exact.grad = param.grad.double()
        optimizer.step(), reference.step()
    h.assert_follows(optimizer, reference)
    for view, base in zip(views, bases, strict=True):  # the gaps are untouched
        base.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(view)
        assert torch.equal(base, view._base)


@pytest.mark.parametrize("extras", [{}, {"state_dtype": torch.int8}], ids=["bf16", "int8"])
def test_alignment_does_not_change_a_bit(kernels, extras):
    results = []
    for offset in (0, 1):
        params = h.parameters(h.CODED_SHAPES, torch.bfloat16)
        for param in params:
            param.data = torch.cat([param.new_zeros(offset), param.flatten()])[offset:].view_as(
                param
            )
        optimizer = h.ours("AdamW", params, **extras)
        h.train(optimizer, steps=range(2))
        results.append(h.snapshot(optimizer))
    h.assert_identical(*results)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_tensor_larger_than_a_cpu_piece(name):
    optimizer, reference = h.pair(name, [(3,), (700, 999), (5,), (131072,), (2,)])
    h.train(optimizer, reference)
    h.assert_follows(optimizer, reference)


def test_more_tensors_than_one_launch_can_name(walker):
    optimizer, reference = h.pair("AdamW", [(2,)] * 600 + [(0,)], extras={"max_grad_norm": 1e9})
    h.train(optimizer, reference, steps=range(2))
    h.assert_follows(optimizer, reference)


@each_of_eight
def test_complex_parameters(walker, name):
    params = h.parameters([(3, 5), ()], torch.complex64)
    optimizer, reference = h.ours(name, params), h.theirs(name, h.copies(params, torch.complex128))
    for _ in range(3):
        for param, exact in zip(params, h.held(reference), strict=True):
            param.grad = torch.randn_like(param).conj()
            exact.grad = param.grad.resolve_conj().to(exact.dtype)
        optimizer.step(), reference.step()
    h.assert_follows(optimizer, reference)


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adagrad"])
@pytest.mark.parametrize("extras", [{}, {"max_grad_norm": 1e9}], ids=["torch's code", "made dense"])
def test_sparse_gradients(walker, name, extras):
    optimizer, reference = h.pair(name, [(9, 4), (3,)], extras=extras)
    for seed in range(3):
        h.give_gradients(seed, optimizer, reference)
        for table, _ in (h.held(optimizer), h.held(reference)):
            table.grad[seed::2] = 0
            table.grad = table.grad.to_sparse(1)
        optimizer.step(), reference.step()
    h.assert_follows(optimizer, reference)
    assert h.held(optimizer)[0].grad.is_sparse


@each_of_eight
def test_differentiable_steps_have_torchs_gradients(name):
    results = []
    for build in (h.ours, h.theirs):
        (start,) = h.parameters([(4,)], torch.float64)
        weight = start.clone()
        weight.grad = start.sin()
        build(name, [weight], differentiable=True).step()
        results.append(torch.autograd.grad(weight.square().sum(), start))
    h.assert_identical(*results)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW"])
def test_classes_keep_torchs_signatures_and_group_keys(name):
    cls, torch_class = getattr(fusedopt, name), getattr(torch.optim, name)
    wanted = [
        (p.name, p.kind, p.default) for p in inspect.signature(torch_class).parameters.values()
    ]
    got = [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]
    assert issubclass(cls, torch_class) and got[: len(wanted)] == wanted
    explicit = cls(h.parameters(), l1_decay=0.0, rounding="stochastic", capturable=False)
    assert explicit.defaults == torch_class(h.parameters()).defaults
    assert not hasattr(explicit, "train") and not hasattr(explicit, "_step_supports_amp_scaling")
