"""The terms that all three tilings share.

Every tile is made of aligned vectors of eight elements. A *lane* is a set of elements with one
channel and one sample, so one scale and one shift serve all of it; a program takes *steps* along
its lanes. In a *planar* tile a lane is one contiguous feature map. A *chained* tile has one lane,
which is a channel's maps in every sample, end to end. Otherwise the memory is read as rows of whole
vectors, and a lane is a column.
"""

from dataclasses import dataclass

from fusedopt.runtime.replay.plan import ceil_div

VECTOR = 8  # elements: 16 bytes of a 16-bit type, one byte of signs and one Philox call
TILE, WARPS, ROW_LANES = 2048, 4, 64  # as the prototype measured best
WARP_STEP = TILE // WARPS  # elements: two vectors a thread
SMALL_MAP = 256  # positions; below this a map's edges and sums cost more than its elements


@dataclass(frozen=True)
class Geometry:
    """A dense tensor, and which of its elements share a mean."""

    samples: int
    channels: int
    positions: int
    channels_last: bool
    groups: int | None  # in each sample; None pools every channel over the whole batch
    varies_by_sample: bool = False  # an operand does, so a lane cannot run down the batch
    is_sequence: bool = False  # of rank 3, so its length may well be new at every step

    @property
    def width(self) -> int:
        """The channels behind one statistic."""
        return self.channels // self.groups if self.groups else 1

    @property
    def units(self) -> int:
        """The number of means."""
        return self.samples * self.groups if self.groups else self.channels

    @property
    def elements(self) -> int:
        return self.samples * self.channels * self.positions

    @property
    def pools(self) -> bool:
        """Whether the whole batch can count as one sample."""
        return not (self.groups or self.varies_by_sample)

    def splits_vectors(self, tile: "Tile") -> bool:
        """Whether two programs may have elements of one vector."""
        if tile.overlaps:
            return not tile.joins and tile.width * self.positions % VECTOR > 0
        if not tile.in_rows:
            return self.positions % VECTOR > 0
        return not self.pools and self.channels * self.positions % VECTOR > 0


@dataclass(frozen=True)
class Load:
    """What the types, the formula and the direction ask of a program that stays on chip."""

    element_bytes: int  # of the widest tensor
    capacity: int  # the most elements that they leave room for in its registers
    backward: bool


@dataclass(frozen=True)
class Tile:
    """What a kernel is compiled for."""

    planar: bool
    lanes: int
    depth: int  # one step's extent along a lane: rows, or else vectors
    ragged: bool  # lanes, or for small maps the tensor, may end inside a vector or a row
    per_sample: bool
    width: int
    folded: bool = False  # a row may hold each channel more than once
    chained: bool = False  # multi-pass only
    by_pixel: bool = False  # multi-pass only: rows run down the batch, and a lane is a pixel
    exact: bool = False  # single-pass only: a map is one whole step, so masks and addresses fold
    units: int = 1  # single-pass only: the statistics of one program
    blocks: int = 1  # not for multi-pass: the tiles that one program holds, side by side
    steps: int = 1  # single-pass only: the steps that it holds
    loops: bool = False  # single-pass only: it reads any further steps twice
    overlaps: bool = False  # small maps only: neighbouring rows may share a vector
    joins: bool = False  # small maps only: they do so only within a tile, which stores it once
    parts: int = 1  # small maps only: the rows of a group, each with `width` channels
    only_sums: bool = False  # small maps only: the first launch over a group of several rows
    merged: int = 1  # multi-pass only: the statistics of a program that only merges

    @property
    def in_rows(self) -> bool:
        return not (self.planar or self.chained)

    @property
    def elements(self) -> int:
        """Those of one step, with its padding."""
        return self.blocks * self.lanes * self.depth * (1 if self.in_rows else VECTOR)


@dataclass(frozen=True)
class Tiling:
    """A tile, and the sizes that go with it at run time."""

    tile: Tile
    samples: int
    channels: int
    positions: int
    pitch: int = 1  # vectors in a row
    repeat: int = 1  # neighbours in memory that belong to one channel
    resident: int = 1  # multi-pass only: the programs that share a multiprocessor

    @property
    def sizes(self) -> tuple[int, ...]:
        """The run-time arguments that every kernel over the tensor takes, in order."""
        return self.samples, self.channels, self.positions, self.pitch, self.repeat

    @property
    def copies(self) -> int:
        """The lanes that one channel of one sample has."""
        return self.pitch * VECTOR // self.channels if self.tile.in_rows else 1

    @property
    def length(self) -> int:
        """The most whole vectors or rows that a lane has."""
        if self.tile.planar:
            return self.positions // VECTOR
        if self.tile.chained:
            return self.positions // self.repeat * (self.repeat // VECTOR)
        return self.positions * self.channels // (self.pitch * VECTOR)

    @property
    def steps(self) -> int:
        """Those of the longest lane."""
        return max(ceil_div(self.length, self.tile.depth), 1)

    @property
    def lane_blocks(self) -> int:
        """The programs that it takes to cover every lane once."""
        if self.tile.in_rows:
            return self.samples * ceil_div(self.pitch * VECTOR, self.tile.lanes)
        return ceil_div(self.samples * self.channels, self.tile.lanes)


@dataclass(frozen=True)
class Division:
    """The launch of one kernel over the tensor."""

    tile: Tile
    programs: int
    warps: int
    sizes: tuple[int, ...]  # the kernel's last run-time arguments
    partials: tuple[int, int, int]  # the sums that it leaves: [samples, rows, channels]
    registers: int | None = None  # the most that a thread may use
