"""What training code does around a step, with fusedopt's AdamW and with torch's."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor, nn

import fusedopt
from bench.parameter_lists import shapes_of, size_of
from bench.race import FULL, GPU, Case, Race
from bench.steps import DEFAULT, FUSED, parameters
from bench.timing import DEVICE, Work

Habit = Callable[[Any, list[Tensor]], Work]  # takes a class of AdamW


def first_step(adamw: Any, params: list[Tensor]) -> Work:
    return lambda: adamw(params).step()


def scheduled(adamw: Any, params: list[Tensor]) -> Work:
    optimizer = adamw(params)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    return lambda: (optimizer.step(), schedule.step())


def scaled(adamw: Any, params: list[Tensor]) -> Work:
    """With `fused=True`, as the manual advises for a `GradScaler`."""
    optimizer = adamw(params, fused=True) if adamw is fusedopt.AdamW else adamw(params)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1.0, growth_interval=10**9)
    scaler.scale(params[0].detach().sum())
    return lambda: (scaler.step(optimizer), scaler.update())


def gradients_come_and_go(adamw: Any, params: list[Tensor]) -> Work:
    """As with experts, or with stochastic depth: each step leaves another third out."""
    optimizer, grads = adamw(params), [param.grad for param in params]
    turns = itertools.cycle(range(3))

    def work() -> None:
        turn = next(turns)
        for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if number % 3 == turn else grad
        optimizer.step()

    return work


def weights_replaced(adamw: Any, params: list[Tensor]) -> Work:
    """As in code that clips weights by assigning to `.data`."""
    optimizer = adamw(params)

    def work() -> None:
        optimizer.step()
        for param in params:
            param.data = param.data.clamp(-1, 1)

    return work


def saving(adamw: Any, params: list[Tensor]) -> Work:
    optimizer = adamw(params)
    optimizer.step()
    return optimizer.state_dict


def loading(adamw: Any, params: list[Tensor]) -> Work:
    optimizer = adamw(params)
    optimizer.step()
    return functools.partial(optimizer.load_state_dict, optimizer.state_dict())


def noisy_weights(adamw: Any, params: list[Tensor]) -> Work:
    @contextlib.contextmanager
    def by_hand(params: list[Tensor], std: float) -> Any:
        originals = [param.detach().clone() for param in params]
        for param in params:
            param.detach().add_(torch.randn_like(param), alpha=std)
        yield
        for param, original in zip(params, originals, strict=True):
            param.detach().copy_(original)

    noise = fusedopt.weight_noise if adamw is fusedopt.AdamW else by_hand

    def work() -> None:
        with noise(params, 0.01):
            pass

    return work


HABITS: list[Habit] = [
    *(first_step, scheduled, scaled, gradients_come_and_go),
    *(weights_replaced, saving, loading, noisy_weights),
]


@FULL
@pytest.mark.parametrize("model", ["mlp", "resnet50"])
@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_habit(race: Race, backend: None, habit: Habit, model: str) -> None:
    classes = fusedopt.AdamW, torch.optim.AdamW, functools.partial(torch.optim.AdamW, fused=True)
    lists = [parameters(shapes_of(model)) for _ in classes]
    mine, default, fused = map(habit, classes, lists)
    for work in (mine, default) * 3:
        work()
    torch.testing.assert_close(*lists[:2])
    peers = {DEFAULT: default, FUSED: fused}
    targets = {
        DEFAULT: 0.9 if habit in (saving, loading) else 1.0
    }  # ours checks every tensor first
    feature = habit.__name__.replace("_", " ")
    race(Case(feature, size_of(model), mine, peers, speedup_targets=targets))


@FULL
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_gradient(race: Race, name: str) -> None:
    """A large embedding beside a small dense head."""

    def build(library: Any) -> tuple[nn.Module, Work]:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(100_000, 64, sparse=True), nn.Linear(64, 8)).to(DEVICE)
        model(torch.randint(100_000, (512,), device=DEVICE)).sum().backward()
        step = getattr(library, name)(model.parameters(), lr=1e-3).step
        step()
        return model, step

    (model, mine), (twin, theirs) = build(fusedopt), build(torch.optim)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    peers, targets = {DEFAULT: theirs}, {DEFAULT: 1.0}
    race(Case(f"{name}, sparse", 512 * 64, mine, peers, speedup_targets=targets))


@pytest.mark.parametrize(
    ("width", "depth"), [pytest.param(2048, 256, marks=GPU), pytest.param(512, 64, marks=FULL)]
)
def test_step_in_backward(race: Race, width: int, depth: int) -> None:
    """A whole step of a deep bf16 MLP on one sample, so that activations weigh nothing."""
    placed = {"dtype": torch.bfloat16, "device": DEVICE}
    sample, steps, notes, models = torch.ones(1, width, **placed), {}, {}, []
    size = depth * (width + 1) * width

    def stepping(model: nn.Module, optimizer: Any) -> Work:
        if optimizer is None:
            return lambda: model(sample).sum().backward()
        return lambda: (model(sample).sum().backward(), optimizer.step(), optimizer.zero_grad())

    for name in ("in backward", "after backward"):
        torch.manual_seed(0)
        before = torch.cuda.memory_allocated() if sample.is_cuda else 0
        models.append(nn.Sequential(*(nn.Linear(width, width, **placed) for _ in range(depth))))
        optimizer = fusedopt.AdamW(models[-1].parameters(), state_dtype=torch.int8)
        if name == "in backward":
            optimizer.step_in_backward()
        steps[name] = stepping(models[-1], None if name == "in backward" else optimizer)
        steps[name]()
        if sample.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            steps[name]()
            peak = torch.cuda.max_memory_allocated() - before
            notes[f"peak bytes a parameter, {name}"] = peak / size
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    race(Case("step_in_backward", size, steps.pop("in backward"), steps, notes=notes))
