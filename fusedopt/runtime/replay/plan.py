"""What a layer's host function sees, and the plan of allocations and launches that it leaves.

A host function never touches a real tensor. So its plan depends on nothing but the layouts and
options that it was given, and can be replayed for every call that shares them.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusedopt.runtime.compat import triton_compiler
from fusedopt.runtime.compat.triton_compiler import (
    KernelSignature,
    Variable,
    flattened,
    map_members,
)

VECTOR_BYTES = 16  # the widest load or store of one thread
Shape = tuple[int, ...]

# A buffer's `source` is the slot that it copies, or one of these. csrc/host/plan.h has them too.
EMPTY, RANDOM = -1, -2
NUMBERS = float, int  # the inputs that are scalars; a kernel gets them as fp32
SEEDS = 2**62  # a RANDOM buffer is drawn below this on every path, so all give the same masks


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides: Shape = (1,) if shape else ()
    for size in shape[:0:-1]:
        strides = (strides[0] * size, *strides)
    return strides


def _strides_in_order(shape: Sequence[int], order: Sequence[int]) -> Shape:
    """The strides of a tensor without gaps whose dimensions lie in `order`, outermost first."""
    ordered = contiguous_strides([shape[dim] for dim in order])
    return tuple(ordered[order.index(dim)] for dim in range(len(shape)))


def channels_last_strides(shape: Sequence[int]) -> Shape:
    """With dimension 1 innermost, for any rank from 2 up."""
    return _strides_in_order(shape, (0, *range(2, len(shape)), 1))


@dataclass(slots=True, eq=False)
class Spec:
    """A tensor without its data. It answers a tensor's questions about layout."""

    slot: int | None  # its position among the plan's tensors; None if backward cannot read it
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    aligned: bool = True  # starts on a 16-byte boundary
    source: int = EMPTY
    needs_grad: bool = False  # of an input: in forward it may, and in backward it does
    requires_grad: bool = False  # of an input, as forward saw it

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def element_size(self) -> int:
        return self.dtype.itemsize

    def has_strides(self, strides: Shape) -> bool:
        """Whether these strides address the same memory. Those of size-1 dimensions are free."""
        return self.strides == strides or all(
            size == 1 or mine == theirs
            for size, mine, theirs in zip(self.shape, self.strides, strides, strict=True)
        )

    def is_contiguous(self) -> bool:
        return self.has_strides(contiguous_strides(self.shape))

    def dense_strides(self) -> Shape:
        """Strides that keep this tensor's order in memory, and leave no gap and no overlap."""
        if self.is_contiguous() or 0 in self.strides:
            return contiguous_strides(self.shape)
        order = sorted(range(self.dim()), key=lambda dim: -self.strides[dim])
        return _strides_in_order(self.shape, order)


def promoted(first: Spec, *others: Spec | None) -> torch.dtype:
    """The type of arithmetic on the floating-point ones of these tensors."""
    dtype = first.dtype
    for other in others:
        if other and other.dtype != dtype and other.dtype.is_floating_point:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


@dataclass(slots=True, eq=False)
class Scalar:
    """A number that may change with every call. A host function can only hand it to a kernel."""

    index: int  # its position among the call's numbers


Argument = Spec | Scalar | int | float | None
Group = tuple[Any, ...]  # arguments or further groups, which a kernel takes as one parameter


def _kind(value: Argument, varies: bool) -> Any:
    """What a kernel is compiled for, of one argument."""
    if value is None:
        return None
    if isinstance(value, Spec):
        assert value.slot is not None, "backward can only reach what forward saved"
        return Variable(value.dtype, VECTOR_BYTES if value.aligned else 1)
    if not isinstance(value, int):
        return Variable("fp32", 1)
    if value == 1 and not varies:
        return 1
    # Finer than Triton's own "divisible by 16 or not": a width of 1000 gets vectors.
    divisor = 1 if varies else (value | 16) & -(value | 16)
    return Variable("i32" if -(2**31) <= value < 2**31 else "i64", divisor)


@dataclass(slots=True)
class KernelLaunch:
    """One launch of a plan. csrc/host/plan.h reads `grid` and `arguments`."""

    kernel: Any
    grid: tuple[int, ...]  # always three sizes
    parameters: tuple[Argument | Group, ...]  # as the kernel declares them
    arguments: tuple[Argument, ...]  # the same with the groups flattened, as the GPU gets them
    constants: tuple[tuple[str, Any], ...]
    warps: int

    @property
    def signature(self) -> KernelSignature:
        varying = triton_compiler.unspecialized(self.kernel)
        kinds = tuple(
            map_members(functools.partial(_kind, varies=at in varying), value)
            for at, value in enumerate(self.parameters)
        )
        return KernelSignature(self.kernel, kinds, self.constants, self.warps)


@dataclass(frozen=True)
class Gpu:
    """The facts about a device that tilings depend on."""

    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may use


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(1, 227 * 1024)  # the interpreter: few programs, so that small tests loop
    facts: Any = torch.cuda.get_device_properties(device)
    shared = getattr(facts, "shared_memory_per_block_optin", facts.shared_memory_per_block)
    return Gpu(facts.multi_processor_count, shared)  # ROCm has no opt-in size


class Run:
    """Collects what a host function allocates and launches."""

    def __init__(
        self, inputs: int, gpu: Gpu, shapes_only: bool = False, autocast: bool = False
    ) -> None:
        self.inputs = self.slots = inputs
        self.autocast = autocast  # whether a GPU's was on in forward
        self.gpu = gpu
        # Under torch.compile sizes are symbols, and comparing one would tie the graph to it.
        # A host function then returns as soon as it has allocated its results.
        self.shapes_only = shapes_only
        self.seed: Spec | None = None  # one int64, the same in both directions, if there is dropout
        self.needs_backward = True  # if not, forward may skip what only backward reads
        self.buffers: list[Spec] = []
        self.launches: list[KernelLaunch] = []

    def empty(
        self, shape: Shape, dtype: torch.dtype, strides: Shape | None = None, source: int = EMPTY
    ) -> Spec:
        """A new tensor, contiguous unless strides are given."""
        buffer = Spec(self.slots, shape, strides or contiguous_strides(shape), dtype, True, source)
        self.slots += 1
        self.buffers.append(buffer)
        return buffer

    def with_strides(self, tensor: Spec, strides: Shape) -> Spec:
        """An input in the given layout: itself if possible, else a copy made before any launch."""
        if not self.shapes_only and (tensor.strides == strides or tensor.has_strides(strides)):
            return tensor
        assert tensor.slot is not None
        return self.empty(tensor.shape, tensor.dtype, strides, self.origin(tensor))

    def contiguous(self, tensor: Any) -> Any:
        """An input as a contiguous tensor. None stays None."""
        return tensor and self.with_strides(tensor, contiguous_strides(tensor.shape))

    def relaid(self, buffer: Spec, strides: Shape) -> Spec:
        """A result in the given layout: itself if possible, else a copy made after the launches."""
        if buffer.has_strides(strides):
            return buffer
        assert buffer.slot is not None
        return self.empty(buffer.shape, buffer.dtype, strides, buffer.slot)

    def origin(self, tensor: Spec | None) -> int:
        """The slot of a tensor, or of the input that it copies; -1 for None."""
        if tensor is None:
            return -1
        assert tensor.slot is not None, "backward can only reach the inputs that forward saved"
        return tensor.source if 0 <= tensor.source < self.inputs else tensor.slot

    def launch(
        self,
        kernel: Any,
        grid: int | tuple[int, ...],
        *parameters: Argument | Group,
        warps: int = 4,
        **constants: Any,
    ) -> None:
        """Launch a Triton kernel. Its `tl.constexpr` parameters come last, and go by name.

        `maxnreg` among them is no parameter: it limits the registers of a thread.

        Triton's own launcher ignores `do_not_specialize` inside a group. Where it has to serve, an
        integer that varies from call to call and is no parameter of its own costs a few variants.
        """
        sizes = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if 0 not in sizes:
            arguments, named = flattened(parameters), tuple(constants.items())
            self.launches.append(KernelLaunch(kernel, sizes, parameters, arguments, named, warps))


class LaunchPlan(NamedTuple):
    """One direction of one operator. Slots count its input tensors, then its buffers."""

    buffers: list[Spec]
    launches: list[KernelLaunch]
    results: list[int]  # slots, with -1 for None
    mutated: Sequence[int] = ()  # slots of the inputs that the launches write to
    outputs: int = 0  # how many of a forward's results are outputs; the others are saved

    @property
    def is_backward(self) -> bool:
        """Every forward has an output, and gradients count as none."""
        return self.outputs == 0
