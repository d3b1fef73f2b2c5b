"""Stand-ins for logits that only a loss will read, so that they need not be computed on their own.

They answer what code asks of logits on the way to a loss. Whatever they cannot defer, they compute.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.fusion.runtime import guards
from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS
from fusedopt.nn.cross_entropy.prologue import NO_PROLOGUE, Prologue, composed
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES
from fusedopt.tracing.formula import Formula, cached, trace

# What a stand-in has, beside subscripts.
METADATA = "device", "dim", "dtype", "ndim", "shape", "size"
VIEWS = "contiguous", "flatten", "permute", "reshape", "to", "transpose", "view"
ADD = trace(lambda first, second: first + second, 2)
_NUMBERS = int, float


@cached
def _cast(dtype: torch.dtype) -> Formula:
    return trace(lambda logits: logits.to(dtype), 1)


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


class Projection:
    """`F.linear(hidden, weight, bias)`. A view of its rows is that view of `hidden`.

    With `transposed`, the classes lie in the middle of three dimensions, as for torch's loss.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Any, transposed: bool = False) -> None:
        self.hidden, self.weight, self.bias, self.transposed = hidden, weight, bias, transposed
        self.device = hidden.device

    @property
    def dtype(self) -> torch.dtype:
        narrow = self.hidden.dtype in FLOATS and references.autocast_dtype(self.hidden)
        return narrow or self.hidden.dtype

    @property
    def shape(self) -> torch.Size:
        rows, classes = self.hidden.shape[:-1], self.weight.shape[0]
        return torch.Size((rows[0], classes, rows[1]) if self.transposed else (*rows, classes))

    def computed(self) -> Tensor:
        logits = F.linear(self.hidden, self.weight, self.bias)
        return logits.transpose(1, 2) if self.transposed else logits

    def _of(self, hidden: Tensor) -> "Projection":
        return Projection(hidden, self.weight, self.bias)

    def contiguous(self) -> "Projection":
        return self

    def reshape(self, *shape: Any) -> Any:
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        if sizes and not self.transposed and not isinstance(sizes[0], torch.dtype):
            rows, last = math.prod(self.hidden.shape[:-1]), sizes[-1]
            if last == self.weight.shape[0] or (last == -1 and math.prod(sizes[:-1]) == rows):
                return self._of(self.hidden.reshape(*sizes[:-1], self.hidden.shape[-1]))
        return self.computed().contiguous().view(*shape)

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        if self.transposed or end_dim in (-1, self.hidden.dim() - 1):
            return self.computed().flatten(start_dim, end_dim)
        return self._of(self.hidden.flatten(start_dim, end_dim))

    def transpose(self, dim0: int, dim1: int) -> Any:
        if self.hidden.dim() == 3 and (dim0 in (1, -2), dim1 in (2, -1)) == (True, True):
            return Projection(self.hidden, self.weight, self.bias, not self.transposed)
        if self.hidden.dim() == 3 and (dim1 in (1, -2), dim0 in (2, -1)) == (True, True):
            return self.transpose(dim1, dim0)
        return self.computed().transpose(dim0, dim1)

    def permute(self, *dims: Any) -> Any:
        if self.hidden.dim() == 3 and dims in ((0, 2, 1), ((0, 2, 1),)):
            return self.transpose(1, 2)
        return self.computed().permute(*dims)

    def __getitem__(self, index: Any) -> Any:
        """Any choice of rows, and a slice of the classes."""
        parts = list(index) if isinstance(index, tuple) else [index]
        masks = [isinstance(part, Tensor) and part.dtype == torch.bool for part in parts]
        known = [
            part is Ellipsis or type(part) in (int, slice) or (mask and part.dim() > 0)
            for part, mask in zip(parts, masks, strict=True)
        ]
        if self.transposed or not all(known):
            return self.computed()[index]
        indexed = sum([part.dim() if mask else 1 for part, mask in zip(parts, masks, strict=True)])
        if indexed < self.hidden.dim() and not any(part is Ellipsis for part in parts):
            return self._of(self.hidden[index])
        if not isinstance(parts[-1], slice):
            return self.computed()[index]
        hidden, classes = self.hidden[(*parts[:-1], slice(None))], parts[-1]
        if _is_whole(classes):
            return self._of(hidden)
        return Projection(
            hidden, self.weight[classes], self.bias if self.bias is None else self.bias[classes]
        )

    def takes_bias(self, other: Any) -> bool:
        """Whether adding this is adding to the bias."""
        return (
            type(other) in PLAIN_TYPES
            and not self.transposed
            and other.dtype in FLOATS
            and other.device == self.device
            and 0 < other.dim() <= self.hidden.dim()
            and other.shape[-1] == other.numel() == self.weight.shape[0]
        )

    def plus(self, bias: Tensor) -> "Projection":
        bias = bias.reshape(-1) if self.bias is None else bias.reshape(-1) + self.bias
        return Projection(self.hidden, self.weight, bias.to(self.weight.dtype))


def _viewing(name: str) -> Any:
    """A view of the source is that view of its elementwise function."""

    def method(self: "DeferredLogits", *args: Any, **kwargs: Any) -> "DeferredLogits":
        source = self.source
        if isinstance(source, Projection) and kwargs and name not in ("flatten", "transpose"):
            source = source.computed()
        return DeferredLogits(getattr(source, name)(*args, **kwargs), self.prologue)

    return method


class DeferredLogits:
    """An elementwise function of a `Projection`, or of a tensor."""

    def __init__(self, source: Any, prologue: Prologue = NO_PROLOGUE) -> None:
        self.source, self.prologue = source, prologue

    contiguous, flatten, permute = map(_viewing, ("contiguous", "flatten", "permute"))
    reshape, transpose, __getitem__ = map(_viewing, ("reshape", "transpose", "__getitem__"))
    device = property(lambda self: self.source.device)
    shape = property(lambda self: self.source.shape)
    ndim = property(lambda self: len(self.source.shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.prologue.dtype(self.source.dtype, references.autocasting(self._tensor()))

    def _tensor(self) -> Tensor:
        return self.source.hidden if isinstance(self.source, Projection) else self.source

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def view(self, *shape: Any, **keywords: Any) -> Any:
        """As `reshape`: the function's result may be dense where its argument has gaps."""
        if keywords or (shape and isinstance(shape[0], torch.dtype)):
            return self.computed().view(*shape, **keywords)
        return self.reshape(*shape)

    def to(self, *args: Any, **keywords: Any) -> Any:
        where = args[0] if len(args) == 1 and not keywords else None
        if isinstance(where, torch.dtype) and where in FLOATS:
            return DeferredLogits(self.source, composed(_cast(where), (self.prologue,)))
        if isinstance(where, torch.device) and where == self.device:
            return self
        return self.computed().to(*args, **keywords)

    def float(self) -> Any:
        return self.to(torch.float32)

    def computed(self) -> Tensor:
        source = self.source
        return self.prologue(source.computed() if isinstance(source, Projection) else source)


def computed(value: Any) -> Any:
    return value.computed() if isinstance(value, DeferredLogits) else value


def project(hidden: Any, weight: Any, bias: Any = None) -> Any:
    """`F.linear`, deferred."""
    plain = all(type(t) in PLAIN_TYPES for t in (hidden, weight, weight if bias is None else bias))
    if not (plain and hidden.dim() > 1 and weight.dim() == 2 and (bias is None or bias.dim() == 1)):
        return F.linear(hidden, weight, bias)
    return DeferredLogits(Projection(hidden, weight, bias))


def multiply(hidden: Any, matrix: Any) -> Any:
    """`hidden @ matrix`, deferred."""
    is_matrix = type(matrix) in PLAIN_TYPES and matrix.dim() == 2
    return project(hidden, matrix.t()) if is_matrix else hidden @ matrix


def _source(value: Any) -> Any:
    return value.source if isinstance(value, DeferredLogits) else value


def _with_bias(formula: Formula, operands: tuple[Any, ...]) -> tuple[Any, Any] | None:
    """The projection and the vector, if the formula adds one to the other."""
    if formula.text != ADD.text:
        return None
    logits, bias = operands if isinstance(operands[0], DeferredLogits) else operands[::-1]
    bare = isinstance(_source(logits), Projection) and logits.prologue.formula is None
    return (logits.source, bias) if bare and logits.source.takes_bias(bias) else None


def can_defer(formula: Formula, *operands: Any) -> bool:
    """Whether the operands are numbers, and functions of the same logits."""
    if _with_bias(formula, operands):
        return True
    sources = [_source(each) for each in operands if type(each) not in _NUMBERS]
    if not sources or any(each is not sources[0] for each in sources):
        return False
    first = sources[0]
    return isinstance(first, Projection) or (
        guards.can_fuse_in_eager(first) and first.dtype in FLOATS
    )


def defer(formula: Formula, *operands: Any) -> DeferredLogits:
    """The formula of operands for which `can_defer` holds."""
    if found := _with_bias(formula, operands):
        projection, bias = found
        logits = DeferredLogits(projection.plus(bias))
        dtype = torch.promote_types(projection.dtype, bias.dtype)
        return logits if dtype == projection.dtype else logits.to(dtype)
    parts: list[Any] = []
    for each in operands:
        if type(each) in _NUMBERS:
            parts.append(each)
        else:
            source = _source(each)
            parts.append(each.prologue if isinstance(each, DeferredLogits) else NO_PROLOGUE)
    return DeferredLogits(source, composed(formula, parts))
