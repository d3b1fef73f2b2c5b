"""How a channel norm's tensor is cut into programs. Plain arithmetic on sizes; no Triton.

`geometry` defines the terms, and each other module plans the kernels of its name.

Kernels are compiled for a tile, so no tile and no choice of a path may depend on the batch size.
They depend on the size of a map only through a few wide classes.

A prototype measured best on an H100 with 2,048 elements on 4 warps, 64 lanes to a row, and four to
eight summing programs for each multiprocessor. No other constant here is timed: they come from
counts of bytes, instructions and registers, for the reason beside each.
"""

from fusedopt.nn.channel_norm.tiling import single_pass, small_maps
from fusedopt.nn.channel_norm.tiling.geometry import VECTOR, Geometry, Load, Tile
from fusedopt.runtime.replay.plan import Gpu

# Bytes of a ragged map. Its edges move by the element, and under this they cost the single-pass
# kernels more accesses than reading the whole tensor again does.
EDGY_MAP = 192


def on_chip(
    geometry: Geometry, gpu: Gpu, load: Load
) -> single_pass.SinglePass | small_maps.SmallMaps | None:
    """The better of the single-pass and the small-maps tiling, if either serves.

    Both read the memory once, but for small maps in parts. Neither takes a batch norm, whose
    statistics grow with the batch.
    """
    if not geometry.groups:
        return None
    by_map = single_pass.divided(geometry, load)
    if by_map and _suits_maps(geometry, by_map.tile):
        return by_map
    if whole := small_maps.divided(geometry, gpu, load):
        return whole
    if by_map and not _is_mostly_edges(geometry, by_map.tile, load):
        return by_map
    return small_maps.in_parts(geometry, gpu, load) or by_map


def _is_mostly_edges(geometry: Geometry, by_map: Tile, load: Load) -> bool:
    return by_map.ragged and geometry.positions * load.element_bytes < EDGY_MAP


def _suits_maps(geometry: Geometry, by_map: Tile) -> bool:
    """Whether maps fill their lanes, and cache lines, and a tile has no groups to keep apart.

    Going by maps then takes as few instructions, and fewer to start and end a program. A sequence
    keeps to one tiling, so that few lengths compile.
    """
    fills = by_map.exact and geometry.positions >= 8 * VECTOR
    return fills and 1 in (by_map.units, by_map.width) and not geometry.is_sequence
