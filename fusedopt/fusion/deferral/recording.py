"""Keeps the operations that are pending, and computes them when they are needed.

The sequences of operations that have been seen form a tree. Recording one more is a look-up in the
current position, and each position keeps its programs. So only a new sequence costs any analysis.
"""

import functools
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fusedopt.fusion.deferral.graph import DEFERRED_DTYPES, Constants, Kind, Node, Operation
from fusedopt.fusion.deferral.operations import CAST, DROPOUT, INPUT
from fusedopt.fusion.deferral.programs import building
from fusedopt.fusion.deferral.programs.copies import with_copies
from fusedopt.fusion.runtime.deferred import TENSORS, Bundle, Deferred, current
from fusedopt.nn.core import references
from fusedopt.runtime.backend import forced_backend
from fusedopt.runtime.compat import torch_autograd, torch_modes
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES
from fusedopt.runtime.compat.torch_modules import is_parameter

# The tree starts again beyond this, at about 1 kB each. A model needs a few thousand, and up to
# a hundred more for each batch size or length.
MOST_POSITIONS = 2**16
# Operations. It bounds the time for which the GPU may wait, and the cost of a loop of any length.
LONGEST = 512
# The tensors that the callers of code with no tape will overwrite, in the form of `callers`. That
# code may start a tape of its own, as a norm with a hook does.
OUTER: ContextVar[Any] = ContextVar("outer", default=None)


class Given(NamedTuple):
    """An argument that is not part of the sequence, and is appended to `inputs` on each call."""

    needs_grad: bool = False


SETTING = Given()
TRAINED = Given(needs_grad=True)


def parameter(value: Any) -> Given | Literal[False] | None:
    """How a weight or a bias enters the sequence. False if it is no ordinary tensor."""
    if type(value) in PLAIN_TYPES:
        return TRAINED if value.requires_grad else SETTING
    return None if value is None else False


class Mode(NamedTuple):
    """The state that operations depend on. It cannot change while any is pending."""

    device: torch.device
    autocast: torch.dtype | None
    grad_enabled: bool


class Position:
    """A sequence of operations, by its last one."""

    __slots__ = (
        *("following", "inputs", "is_full", "length", "mode"),
        *("node", "previous", "programs", "steps"),
    )
    count = 0  # of all positions and steps

    def __init__(self, mode: Mode, previous: "Position | None", node: Any, inputs: Any) -> None:
        self.mode, self.previous, self.node, self.inputs = mode, previous, node, inputs
        self.length: int = previous.length + 1 if previous else 0
        self.is_full = self.length >= LONGEST
        self.following: dict[Any, Position] = {}
        self.programs: dict[Any, building.Program] = {}
        self.steps: dict[bytes, Any] = {}  # see steps.py
        count_growth()

    def extend(self, key: tuple[Any, ...]) -> "Position":
        if key[0] is INPUT:
            node = Node(INPUT, device=self.mode.device)
            _, node.ndim, node.dtype, needs_grad, node.is_parameter = key
            node.needs_grad = needs_grad and self.mode.grad_enabled
            inputs = [node]
        else:
            operation, given, settings, whole, ndim = key
            args = [self._input(each) if type(each) is Given else each for each in given]
            inputs = [new for new, old in zip(args, given, strict=True) if new is not old]
            node = Node(operation, tuple(args), settings, whole, ndim, None, self.mode.device)
            tensors = [each for each in node.operands if each not in inputs]
            node.dtype = _dtype_of(node, self.mode)
            node.needs_grad = any(each.needs_grad for each in node.operands)
            derived = all(each.is_statistic for each in tensors) and node.kind is Kind.ELEMENTWISE
            node.is_statistic = derived or node.kind is Kind.REDUCTION
        return self.following.setdefault(key, Position(self.mode, self, node, inputs))

    def _input(self, given: Given) -> Node:
        needs_grad = given.needs_grad and self.mode.grad_enabled
        return Node(INPUT, needs_grad=needs_grad, is_parameter=True)

    def program(self, key: tuple[Any, ...]) -> building.Program:
        """`key` has each node that is needed, followed by whether it is exposed.

        After those may come the set of the nodes that the model will overwrite.
        """
        path, position = [], self
        while position.previous:
            path.append(position)
            position = position.previous
        inputs = [node for position in reversed(path) for node in position.inputs]
        nodes = [each.node for each in reversed(path) if each.node.operation is not INPUT]
        wanted = dict(zip(key[::2], key[1::2], strict=False))
        if len(key) % 2:
            nodes, wanted = with_copies(nodes, wanted, key[-1])
        self.programs[key] = building.build(inputs, nodes, wanted, self.mode.autocast)
        return self.programs[key]


_new = object.__new__
_PROBES = (), (0,), (1, 2)  # by rank. A variance warns of an empty tensor.
_ROOTS: dict[Any, Any] = {}  # the empty sequence of each mode, and the steps that start from none


def count_growth() -> None:
    Position.count += 1
    if Position.count > MOST_POSITIONS:
        Position.count = 0
        _ROOTS.clear()


def _dtype_of(node: Node, mode: Mode) -> torch.dtype:
    name, kind = node.name, node.kind
    if kind is Kind.ELEMENTWISE and node.operation not in (CAST, DROPOUT):
        described = [(getattr(a, "dtype", None), min(getattr(a, "ndim", 0), 1)) for a in node.args]
        return _probed(node.operation, tuple(described), node.settings, mode)
    dtype = node.args[0].dtype
    if kind is Kind.REDUCTION:
        return _probed(node.operation, ((dtype, 2),), Constants((), (("dim", 1),)), mode)
    if mode.autocast and dtype != torch.float64:
        if kind is Kind.MATMUL:
            return mode.autocast
        is_norm = kind in (Kind.ROW_NORM, Kind.CHANNEL_NORM) and mode.device.type == "cuda"
        if is_norm and torch_autograd.autocast_covers(name):
            return torch.float32
    return node.args[1] if node.operation is CAST else dtype


@functools.lru_cache(maxsize=4096)
def _probed(operation: Operation, described: Any, constants: Any, mode: Mode) -> torch.dtype:
    """The type that torch gives, under the present autocast."""
    args, keywords = constants or Constants()
    with torch_modes.unwatched():
        operands = [
            torch.empty(_PROBES[rank], dtype=dtype, device=mode.device) if dtype else 1.0
            for dtype, rank in described
        ]
        return operation.function(*operands, *args, **dict(keywords)).dtype


class Recording:
    """The pending operations of one call of a fused module, and of the calls that it follows."""

    __slots__ = (
        *("callers", "draws", "inputs", "is_unhooked", "leaves", "position"),
        *("read", "scratch", "tables", "written"),
    )

    def __init__(self) -> None:
        self.position: Any = None  # None if nothing is pending
        self.callers: Any = OUTER.get()  # a linked list of what is live in each calling function
        self.inputs: list[Any] = []
        self.leaves: dict[int, Deferred] = {}  # by the id of a tensor in `inputs`
        self.is_unhooked = False  # no hook is for all modules, and no other code has run since
        self.draws = False  # whether a dropout is pending
        # By id, the tensors made from no activation, such as masks and position tables. Work on
        # those alone is not deferred. `scratch` is the last one, while nothing else refers to it.
        self.tables: dict[int, Tensor] = {}
        self.scratch: Any = None
        # By address, the statistics that pending norms will update; and the operands that might be.
        self.written: dict[int, Tensor] = {}
        self.read: list[Tensor] = []

    def record(self, key: tuple[Any, ...], shape: torch.Size, inputs: Any = ()) -> Deferred:
        """`key` has the operation, and its node's `args`, `settings`, `whole` and `ndim`.

        `inputs` has a value for each `Given` among those arguments.
        """
        position = self.position
        self.position = position = position.following.get(key) or position.extend(key)
        if inputs:
            self.inputs += inputs
            self.scratch = None
        result = _new(Deferred)  # without the frame of `__init__`
        result.node, result.shape = position.node, shape
        result.value, result.shares_memory = None, False
        return result

    def operand(self, value: Any) -> Deferred | None:
        """The value as part of the recording. None if operations on it cannot be deferred."""
        if type(value) is Deferred:
            if value.value is None:
                return value
            value = value.value
        if type(value) not in PLAIN_TYPES:
            return None
        if leaf := self.leaves.get(id(value)):
            return leaf
        dtype, needs_grad = value.dtype, value.requires_grad
        if dtype not in DEFERRED_DTYPES or value.layout is not torch.strided or value.is_nested:
            return None
        if self.position is None:
            if not (value.is_cuda or forced_backend()):
                return None
            self.position = _root_for(value)
        elif value.device != self.position.mode.device:
            return None
        if not needs_grad:
            if self.is_outdated(value):
                return None
            self.read.append(value)
        shape = value.shape
        key = INPUT, len(shape), dtype, needs_grad, is_parameter(value)
        self.leaves[id(value)] = leaf = self.record(key, shape, (value,))
        return leaf

    def is_outdated(self, tensor: Tensor) -> bool:
        """Whether a pending norm has yet to update this tensor."""
        if not self.written or tensor.requires_grad:
            return False
        return _overlap([tensor], self.written.values())

    def will_write(self, buffers: Any) -> bool:
        """Note a norm's statistics, unless the order of the update would matter."""
        written = self.written
        if self.read and _overlap(self.read, [each for each in buffers if each is not None]):
            return False
        for each in buffers:
            if each is not None:
                if (address := each.data_ptr()) in written:
                    return False
                written[address] = each
        return True

    def is_private(self, owner: nn.Module, children: Any) -> bool:
        """Whether these children of a module only compute with an argument."""
        raise NotImplementedError

    def overwritten(self, live: tuple[Any, ...]) -> list[Any]:
        """The tensors and stand-ins that later code, here or in a caller, visibly writes to."""
        found, callers = [], self.callers
        while True:
            if ... in live[-1]:
                pairs = zip(live[-1], map(current, live), strict=False)
                found += [each for usage, each in pairs if usage is ... and type(each) in TENSORS]
            if callers is None:
                return found
            live, callers = callers

    def _nodes_of(self, values: list[Any]) -> frozenset[Node]:
        """Those of the stand-ins, and those of the operands that share memory with the tensors."""
        nodes = [each.node for each in values if type(each) is Deferred]
        real = [each for each in values if type(each) is not Deferred]
        real = [each for each in real if torch_autograd.holds_its_values(each)]
        for each in self.inputs if real else ():
            if id(each) in self.leaves and _overlap([each], real):
                nodes.append(self.leaves[id(each)].node)
        return frozenset(nodes)

    def compute(self, live: tuple[Any, ...], *exposed: Any) -> None:
        """Give a tensor to each stand-in that is `live`, live in a caller, or `exposed`."""
        position, self.is_unhooked = self.position, False
        if self.tables:
            self.tables, self.scratch = {}, None
        if position is None:
            return
        wanted: dict[Deferred, bool] = {}
        _collect(exposed, True, wanted)
        callers, overwritten = self.callers, self.overwritten(live)
        while True:
            for usage, value in zip(live[-1], live):  # noqa: B905
                if type(value) is Deferred:
                    if value.value is None and not wanted.get(value):
                        wanted[value] = type(usage) is not tuple or (
                            usage != () and not self.is_private(live[-2], usage)
                        )
                elif type(value) is Bundle:
                    _collect(value, True, wanted)
            if callers is None:
                break
            live, callers = callers
        key: tuple[Any, ...] = ()
        for each, is_exposed in wanted.items():
            key += each.node, is_exposed
        if overwritten and position.mode.grad_enabled:
            key += (self._nodes_of(overwritten),)
        program = position.programs.get(key) or position.program(key)
        values = self.inputs
        self.position, self.inputs, self.leaves, self.draws = None, [], {}, False
        self.read.clear()
        self.written.clear()
        for each, tensor in zip(wanted, program.run(values)):  # noqa: B905
            each.value = tensor


def _collect(values: Any, exposed: bool, wanted: dict[Deferred, bool]) -> None:
    for value in values:
        if type(value) is Deferred:
            if value.value is None:
                wanted[value] = exposed
        elif type(value) is Bundle:
            _collect(value, exposed, wanted)


def _overlap(tensors: Any, buffers: Any) -> bool:
    memory = {each.untyped_storage().data_ptr() for each in buffers}
    return any(
        not torch_autograd.holds_its_values(each) or each.untyped_storage().data_ptr() in memory
        for each in tensors
    )


def _root_for(tensor: Tensor) -> Position:
    key = tensor.device, references.autocast_dtype(tensor), torch.is_grad_enabled()
    return _ROOTS.get(key) or _ROOTS.setdefault(key, Position(Mode(*key), None, None, ()))
