"""A new row count on every call: filling in a plan each time, against Triton's own launcher."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.layers import DEPTH, Layer, leaves
from bench.race import GPU, Case, Race
from bench.test_layers import fused_add_norm
from fusedopt.nn.row_norm.api import norm_formula
from fusedopt.nn.row_norm.operator import ADD_NORM, RowNormOptions
from fusedopt.runtime.replay import binaries
from fusedopt.runtime.replay.plan import SEEDS
from fusedopt.runtime.replay.record import Recording, specs_of

WIDTH, FIRST_ROWS = 768, 500


def launch(recorded: Any, constants: dict[str, Any], programs: int, *arguments: Any) -> None:
    recorded.kernel[programs,](*arguments, num_warps=recorded.warps, **constants)


def by_tritons_launcher() -> Layer:
    """The same three kernels as a Triton library would call them, with nothing looked up."""
    x, weight = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in [(FIRST_ROWS, WIDTH), WIDTH]
    )
    options = RowNormOptions(norm_formula(None, None, 0.1, True, True, True), (WIDTH,), True, 1e-5)
    request = ADD_NORM.request(options, torch.device("cuda", 0), [True] * 4)
    recording = Recording(request, specs_of((x, x, weight, weight, None)))
    given = [
        torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")
        for spec in (*recording.outputs, *recording.saved)
    ]
    plans = recording.plan, recording.backward(specs_of(given), [True] * 4)
    normalize, input_grad, column_sums = (
        partial(launch, each, dict(each.constants)) for plan in plans for each in plan.launches
    )
    from fusedopt.nn.core.masks import dropout_of
    from fusedopt.nn.core.sums import Dim, Sum
    from fusedopt.nn.core.tiles import ABSENT, Noise, View

    def whole(tensor: Tensor) -> View:
        return View(tensor, 0, 0, None)

    def by_columns(tensor: Tensor, start: int | None = None) -> View:
        return View(tensor, 0, None, None, start)

    def recomputed(statistics: Tensor, seed: Tensor) -> tuple[View, Noise]:
        return View(statistics, None, 2, None), Noise(whole(seed), *dropout_of(0.1)[:2], None)

    class AddNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Any:
            rows, y, total = len(x), torch.empty_like(x), torch.empty_like(x)
            seed = x.new_empty(1, dtype=torch.int64).random_(SEEDS)
            statistics = x.new_empty(rows, 2, dtype=torch.float32)
            operands = whole(x), whole(residual), by_columns(weight), by_columns(bias)
            tensors = operands, (whole(y), whole(total)), *recomputed(statistics, seed)
            normalize(rows, *tensors, rows, None, rows, WIDTH, 1e-5)
            ctx.save_for_backward(total, weight, statistics, seed)
            return y, total

        @staticmethod
        def backward(ctx: Any, y_grad: Tensor, total_grad: Tensor) -> Any:
            total, weight, statistics, seed = ctx.saved_tensors
            rows, grads = len(total), [torch.empty_like(t) for t in (total, total, weight, weight)]
            partials, starts = statistics.new_empty(2, rows, WIDTH), (0, rows * WIDTH)
            saved = ABSENT, ABSENT, by_columns(weight), ABSENT, ABSENT, whole(total)
            results = *map(whole, grads[:2]), *(by_columns(partials, at // 8) for at in starts)
            tensors = saved, (whole(y_grad), whole(total_grad)), results
            input_grad(
                rows, *tensors, *recomputed(statistics, seed), ABSENT, rows, None, rows, WIDTH
            )
            dims = (Dim(WIDTH, 1, 1),), (Dim(rows, WIDTH, 0),)
            sums = [
                Sum(partials, grad, *dims, WIDTH, rows, start, 0)
                for grad, start in zip(grads[2:], starts, strict=True)
            ]
            column_sums(2 * WIDTH // 32, tuple(sums))
            return tuple(grads)

    return AddNorm.apply


def ragged_batch(layer: Layer, inputs: list[list[Tensor]], upstream: list[Tensor]) -> Any:
    ADD_NORM.calls.clear()  # so that every row count is new
    outputs = [y for each in inputs for y in layer(*each)]
    return *outputs, *torch.autograd.grad(outputs, [t for each in inputs for t in each], upstream)


@GPU
def test_a_new_row_count_on_every_call(race: Race) -> None:
    shapes = [(rows, WIDTH) for rows in range(FIRST_ROWS, FIRST_ROWS + DEPTH)]
    inputs = [leaves(shape, shape, (WIDTH,), (WIDTH,)) for shape in shapes]
    upstream = [torch.randn_like(t) for each in inputs for t in each[:2]]
    peer = by_tritons_launcher()
    ragged_batch(fused_add_norm, inputs[:1], upstream[:2])
    compiles, results = len(binaries.HANDLES), []
    for layer in (fused_add_norm, peer):
        torch.manual_seed(1)
        results.append(ragged_batch(layer, inputs, upstream))
    torch.testing.assert_close(*results, rtol=2e-2, atol=1e-3)
    assert len(binaries.HANDLES) == compiles
    case = Case(
        "a new row count on every call",
        FIRST_ROWS * WIDTH,
        lambda: ragged_batch(fused_add_norm, inputs, upstream),
        {"Triton's launcher": lambda: ragged_batch(peer, inputs, upstream)},
        speedup_targets={"Triton's launcher": 1.0},
        repeats=DEPTH,
    )
    race(case)
