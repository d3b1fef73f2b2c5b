"""A new row count on every call: recording a plan each time, against Triton's own launcher."""

from typing import Any

import torch
from torch import Tensor

from bench.layers import DEPTH, Layer, leaves
from bench.race import GPU, Case, Race
from bench.test_layers import fused_add_norm
from fusedopt.nn.row_norm.api import ADD_NORM
from fusedopt.runtime.replay import execute
from fusedopt.runtime.replay.plan import SEEDS

WIDTH, FIRST_ROWS = 768, 500


def by_tritons_launcher() -> Layer:
    """The same three kernels as a Triton library would call them, with nothing looked up."""
    from fusedopt.nn.core.masks import dropout_of
    from fusedopt.nn.row_norm import kernels, launch

    dropout = dropout_of(0.1)[:2]
    levels, kind = (None,) * 5, (True, None, False)  # contiguous rows; LayerNorm, no activation
    forward_tile = kernels.Tile(rows=1, block=1024, eighths=6, vector=8)
    backward_tile = kernels.Tile(rows=1, block=1024, eighths=6, vector=8, stages=3)

    class AddNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Any:
            rows, y, total = len(x), torch.empty_like(x), torch.empty_like(x)
            seed = x.new_empty(1, dtype=torch.int64).random_(SEEDS)
            statistics = x.new_empty(rows, 2, dtype=torch.float32)
            kernels.normalize[rows,](
                kernels.ForwardTensors(x, residual, weight, bias, y, total, statistics, seed),
                *(rows, WIDTH, 1e-5, *dropout, *levels, launch.NONE_SCATTERED, *kind, forward_tile),
                num_warps=2,
            )
            ctx.save_for_backward(total, weight, statistics, seed)
            return y, total

        @staticmethod
        def backward(ctx: Any, y_grad: Tensor, total_grad: Tensor) -> Any:
            total, weight, statistics, seed = ctx.saved_tensors
            rows, grads = len(total), [torch.empty_like(t) for t in (total, total, weight, weight)]
            partials = statistics.new_empty(rows, 2, WIDTH)
            given = total, y_grad, total_grad, weight, None, statistics, None, seed
            kernels.input_grad[1, rows](
                kernels.BackwardTensors(*given, *grads[:2], partials),
                *(rows, WIDTH, *dropout, *levels, *kind, backward_tile, 1, 1),
            )
            kernels.column_sums[WIDTH // 32, 2](partials, *grads[2:], rows, WIDTH, 128, 32)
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
    compiles, results = execute._handle.cache_info().misses, []
    for layer in (fused_add_norm, peer):
        torch.manual_seed(1)
        results.append(ragged_batch(layer, inputs, upstream))
    torch.testing.assert_close(*results, rtol=2e-2, atol=1e-3)
    assert execute._handle.cache_info().misses == compiles
    case = Case(
        "a new row count on every call",
        FIRST_ROWS * WIDTH,
        lambda: ragged_batch(fused_add_norm, inputs, upstream),
        {"Triton's launcher": lambda: ragged_batch(peer, inputs, upstream)},
        speedup_targets={"Triton's launcher": 1.0},
        repeats=DEPTH,
    )
    race(case)
