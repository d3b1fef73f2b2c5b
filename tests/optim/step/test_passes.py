"""Rules that need whole tensors: sums, orthogonalization, and every option around them."""

import pytest
import torch

import fusedopt
from examples.custom_optimizer import LARS
from fusedopt import ops
from fusedopt.engine.backends.eager import backend as eager_backend
from fusedopt.engine.orthogonalize import newton_schulz, stacks
from fusedopt.optim.lamb import Lamb
from tests.optim import harness as h

MATRICES = [(24, 64), (64, 24), (24, 64), (6, 3, 2, 2), (3, 5, 7), (0, 4)]


class Nested(fusedopt.Optimizer):
    """Three passes of sums. The moment can be stored in the first, the last gradient cannot."""

    @staticmethod
    def rule(grad, mean, last, *, lr=0.1, weight, step):
        mean = ops.lerp(mean, grad, 0.25)
        centred = mean - ops.mean(mean + last)
        direction = centred / (1 + ops.norm(centred)) + weight / step
        return lr * direction / (1 + ops.norm(direction)) + last / 8, mean, grad


class UnitStep(fusedopt.Optimizer):
    @staticmethod
    def rule(grad, mean, *, lr=100.0):
        mean = ops.lerp(mean, grad, 0.25)
        return lr * mean / ops.norm(mean), mean


class Orthogonal(fusedopt.Optimizer):
    @staticmethod
    def rule(grad, mean, *, lr=1.0, twice=False):
        mean = ops.lerp(mean, grad, 0.25)
        update = ops.orthogonalize(mean, steps=2)
        if twice:
            update = ops.orthogonalize(update / ops.norm(update) + mean / ops.norm(mean), steps=1)
        rows, columns = ops.matrix_shape()
        return lr * rows / columns * update, mean


def orthogonalized(x, steps):
    matrices = x if x.dim() == 3 else x.flatten(1)
    matrices = matrices / matrices.norm(dim=(-2, -1), keepdim=True)
    for _ in range(steps):
        gram = matrices @ matrices.mT
        matrices = 3.4445 * matrices + (-4.775 * gram + 2.0315 * gram @ gram) @ matrices
    return matrices.reshape(x.shape)


def permuted(params):
    """Give some matrices, filters and stacks another order in memory."""
    for param in (param for param in params[1:] if param.dim() > 1):
        order = {2: (1, 0), 3: (2, 1, 0), 4: (0, 3, 2, 1)}[param.dim()]
        param.data = param.data.permute(order).contiguous().permute(order)
    return params


def test_nested_sums_follow_their_equations(backend):
    params = permuted(h.parameters([(33, 1100), (5, 3), (4, 3, 2, 2), (), (0,)]))
    optimizer, wanted = Nested(params), [p.detach().double() for p in params]
    means, lasts, counts = ([0] * len(params) for _ in range(3))
    for seed in range(3):
        h.give_gradients(seed, optimizer)
        params[seed].grad = None
        optimizer.step()
        for i, grad in ((i, p.grad.double()) for i, p in enumerate(params) if i != seed):
            means[i], counts[i] = 0.75 * means[i] + 0.25 * grad, counts[i] + 1
            centred = means[i] - (means[i] + lasts[i]).mean()
            direction = centred / (1 + centred.norm()) + wanted[i] / counts[i]
            wanted[i] = wanted[i] - 0.1 * direction / (1 + direction.norm()) - lasts[i] / 8
            lasts[i] = grad
    h.assert_near(dict(enumerate(p.detach() for p in params)), dict(enumerate(wanted)))


def test_a_users_lars_follows_its_equations():
    (weight,) = h.parameters([(40, 33)])
    optimizer, wanted, velocity = LARS([weight], weight_decay=0.1), weight.detach().double(), 0
    for seed in range(3):
        h.train(optimizer, steps=[seed])
        grad = weight.grad + 0.1 * wanted
        velocity = 0.9 * velocity + 1e-3 * wanted.norm() / grad.norm() * grad
        wanted = wanted - velocity
    h.assert_near({"weight": weight.detach()}, {"weight": wanted})


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_the_norm_is_that_of_the_step_whatever_the_moment_loses(backend, state_dtype):
    (weight,) = h.parameters(h.CODED_SHAPES[:1])
    optimizer = UnitStep([weight], state_dtype=state_dtype)
    for seed in range(2):
        before = weight.detach().double()
        h.train(optimizer, steps=[seed])
        assert (weight.detach() - before).norm().item() == pytest.approx(100, rel=1e-6)
    assert ("mean_float8_code" in optimizer.state[weight]) == (state_dtype == "int8")


def test_neither_alignment_nor_master_weights_change_a_bit(backend):
    narrow = h.parameters([(33, 1100)], torch.bfloat16)
    both = [Lamb(p, lr=0.5, master_weights=True) for p in (narrow, h.copies(narrow, torch.float32))]
    for seed in range(2):
        h.give_gradients(seed, *both, scale=1e-3)
        (shifted,) = h.held(both[1])
        shifted.grad = torch.cat([shifted.new_ones(1), shifted.grad.flatten()])[1:].view_as(shifted)
        both[0].step(), both[1].step()
    h.assert_identical(both[0].master_weight(narrow[0]), shifted.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_units_of_every_length_are_projected(backend, dtype, monkeypatch):
    monkeypatch.setattr(eager_backend, "piece_size", lambda device: 1000)
    shapes = [(1100, 1), (300, 9), (40, 63), (20, 147), (5, 1024), (2, 34_000), (3, 0), (0, 3)]
    params = [*h.parameters(shapes, dtype), permuted(h.parameters([(1,), (7, 300)]))[1]]
    for param in params:
        param.detach().mul_(torch.rand(len(param), 1).to(param) * 3 / max(param.shape[1], 1) ** 0.5)
        param.grad = torch.zeros_like(param)
    wanted = [p.detach().double().renorm(2, 0, 1.5) if p.numel() else p.detach() for p in params]
    optimizer = fusedopt.SGD(params, max_weight_norm=1.5, master_weights=True)
    optimizer.step()
    for param, exact in zip(params, wanted, strict=True):
        h.assert_near({"weight": optimizer.master_weight(param)}, {"weight": exact}, roundings=8)


@pytest.mark.parametrize("twice", [False, True])
def test_orthogonalized_steps_in_any_layout(backend, twice, monkeypatch):
    for module, name in ((stacks, "_CPU_ROUND"), (newton_schulz, "GPU_BATCH")):
        monkeypatch.setattr(module, name, 2 * 24 * 64)  # several rounds
    params = permuted(h.parameters(MATRICES, torch.float64 if twice else torch.float32))
    optimizer, before = Orthogonal(params, twice=twice), h.copies(params, torch.float64)
    h.train(optimizer, steps=[0])
    idle = params[2].detach().clone()
    for param, start in zip(params[:-1], before, strict=False):
        grad = param.grad.double()
        update = orthogonalized(grad, 2)
        update = orthogonalized(update / update.norm() + grad / grad.norm(), 1) if twice else update
        rows, columns = (grad if grad.dim() == 3 else grad.flatten(1)).shape[-2:]
        error = (start - param) * columns / rows - update
        assert error.norm() < 4 * torch.finfo(torch.bfloat16).eps * update.norm()
    params[2].grad = None
    optimizer.step()
    h.assert_identical(params[2].detach(), idle)
    assert all(param.isfinite().all() for param in params)


@pytest.mark.parametrize("cls", [Lamb, Orthogonal])
@pytest.mark.parametrize("backend", ["torch", "cuda"], indirect=True)
@pytest.mark.filterwarnings("ignore:the optimizer skipped a step")
def test_all_options_together_with_a_skipped_step(cls, backend):
    options = {"max_grad_norm": 5.0, "max_weight_norm": 9.0, "ema_decay": 0.7, "fused": True}
    params = h.parameters([(64, 96)], torch.bfloat16)
    wide = cls(h.copies(params, torch.float32), lr=0.1, **options)
    narrow = cls(params, lr=0.1, master_weights=True, state_dtype="int8", **options)
    start = params[0].detach().float()
    narrow.grad_scale, narrow.found_inf = start.new_tensor([8.0, 0.0])
    for seed in range(3):
        h.give_gradients(seed, narrow, wide)
        params[0].grad *= 8
        narrow.step(), wide.step()
    before = h.snapshot(narrow)
    params[0].grad[0, 0] = torch.nan
    narrow.step()
    h.assert_identical(h.snapshot(narrow), before)
    got, wanted = (o.state[h.held(o)[0]]["ema"] for o in (narrow, wide))
    assert (got - wanted).norm() < (wanted - start).norm() / 16  # 8-bit moments have 3 good bits


@pytest.mark.parametrize("cls", [Nested, Orthogonal])
def test_stepping_in_backward_gives_the_same_bits(cls):
    both = [cls(h.parameters([(24, 64), (64, 8)])) for _ in range(2)]
    with both[0].step_in_backward(bucket_bytes=0):
        for first, second in (h.held(optimizer) for optimizer in both * 2):
            (first @ second).sin().sum().backward()
            if first is h.held(both[1])[0]:
                both[1].step(), both[1].zero_grad()
    h.assert_identical(*map(h.snapshot, both))


@pytest.mark.gpu
@pytest.mark.parametrize("cls", [Lamb, Orthogonal])
def test_steps_never_wait_and_replay_in_a_graph(gpu_backend, cls):
    graphed, eager = (cls(h.parameters(MATRICES[:2]), capturable=True) for _ in range(2))
    h.give_gradients(0, graphed, eager)
    torch.cuda.set_sync_debug_mode("error")
    try:
        graphed.step(), eager.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for step in (graph.replay, graphed.step, graph.replay):
        step(), eager.step()
    h.assert_identical(h.snapshot(graphed), h.snapshot(eager))


@pytest.mark.cpu_only
@pytest.mark.parametrize("cls", [Nested, Orthogonal])
def test_a_model_on_the_meta_device_steps(cls):
    weight = torch.ones(4, 4, device="meta")
    weight.grad, optimizer = weight.clone(), cls([weight], max_weight_norm=1.0)
    optimizer.step()
    assert optimizer.state[weight]["mean"].is_meta


def marked_by_fsdp1(weight):
    weight._is_flat_param = True
    return weight


BAD_WEIGHTS = {
    "complex parameters": (Nested, lambda weight: weight.cfloat()),
    "sparse gradients": (Nested, lambda weight: weight),
    "needs whole tensors": (Nested, marked_by_fsdp1),
    r"matrices, and this has shape \(6,\)": (Orthogonal, torch.flatten),
}


@pytest.mark.parametrize("message", BAD_WEIGHTS)
def test_a_bad_tensor_is_named_and_nothing_changes(message):
    cls, spoiled = BAD_WEIGHTS[message]
    good, bad = torch.ones(2, 3, device=h.DEVICE), spoiled(torch.ones(2, 3))
    good.grad, bad.grad = good.clone(), bad.to_sparse() if "sparse" in message else bad.clone()
    optimizer = cls([("good", good), ("bad", bad)])
    with pytest.raises(RuntimeError, match=f"parameter 'bad': .*{message}"):
        optimizer.step()
    assert not optimizer.state and (good == 1).all()


@pytest.mark.cpu_only
def test_orthogonalize_refuses_what_it_cannot_trace():
    def rule_class(function):
        return type("Custom", (fusedopt.Optimizer,), {"rule": staticmethod(function)})

    with pytest.raises(ops.TraceError, match="Python numbers"):
        rule_class(lambda g, *, lr=1.0, n=5: ops.orthogonalize(g, steps=n))(h.parameters())
    with pytest.raises(ops.TraceError, match="same for all elements"):
        rule_class(lambda g, *, lr=1.0: ops.orthogonalize(ops.norm(g)))(h.parameters())


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("cls", "options", "wanted"),
    [
        (Lamb, {"max_grad_norm": None}, 40),
        (LARS, {}, 28),
        (fusedopt.Muon, {}, 24),
        (fusedopt.Muon, {"state_dtype": "bfloat16"}, 20),
        (fusedopt.NAG, {"max_weight_norm": 1.0}, 28),
    ],
)
def test_the_passes_move_the_fewest_bytes(cls, options, wanted):
    (entry,) = cls(h.parameters([(4, 4)]), **options).explain()
    assert entry.bytes_per_step == 16 * wanted
