"""Addresses in tensors too large to allocate here."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fusedopt.nn.channel_norm.kernels import lanes as layout  # noqa: E402
from fusedopt.nn.channel_norm.tiling import multi_pass  # noqa: E402
from fusedopt.nn.channel_norm.tiling.geometry import Geometry  # noqa: E402
from tests.gpu_compiler import GPUS  # noqa: E402


@triton.jit(do_not_specialize=[*layout.Sizes._fields, "splits"])
def highest_offset(
    out, first, samples, channels, positions, pitch, repeat, splits, TILE: tl.constexpr
):
    sizes = layout.Sizes(samples, channels, positions, pitch, repeat)
    lanes, split = layout.multi_pass_lanes(first + tl.program_id(0), splits, sizes, TILE)
    highest = tl.full([], -1, tl.int64)
    if TILE.ragged:
        ends = layout.edges(lanes, tl.maximum(layout.edge_steps(lanes, sizes, TILE) - 1, 0), TILE)
        highest = tl.max(tl.where(ends.mask, ends.offset, -1))
    steps = tl.cdiv(layout.all_steps(lanes, sizes, TILE), splits)
    for step in range(steps):
        piece = layout.interior(lanes, split * steps + step, TILE)
        highest = tl.maximum(highest, tl.max(tl.where(piece.mask, piece.offset, -1)))
    tl.store(out + tl.program_id(0), highest)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("groups", [None, 1])
@pytest.mark.parametrize(
    "shape", [(1, 3, 2**32 + 5), (721, 3, 1001**2), (2**27, 8, 4), (2**12, 64, 2**14)]
)
def test_the_last_programs_end_at_the_last_element_past_2_to_the_31(device, shape, groups, last):
    geometry = Geometry(*shape, last, groups)
    tiling = multi_pass.tiled(geometry)
    sweep = multi_pass.one_sweep(tiling, GPUS[90], multi_pass.PASS, sums=False)
    out = torch.zeros(3, dtype=torch.int64, device=device)
    arguments = sweep.programs - 3, *sweep.sizes[:-2]
    highest_offset[3,](out, *arguments, tiling.tile, enable_fp_fusion=False)
    assert sweep.programs < 2**31 and out.max() == geometry.elements - 1
