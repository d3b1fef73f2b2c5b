"""The base of every fused layer: it picks kernels or the reference, and caches recorded calls."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from fusedopt.nn.core import custom_ops
from fusedopt.nn.core.autograd import Call, Retrace
from fusedopt.runtime import backend, build, fallback
from fusedopt.runtime.backend import forced_backend
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES
from fusedopt.runtime.replay import execute
from fusedopt.runtime.replay.binaries import KernelError
from fusedopt.runtime.replay.plan import NUMBERS, gpu_of
from fusedopt.runtime.replay.record import Request, specs_of

FLOATS = torch.float32, torch.bfloat16, torch.float16  # what the kernels compute on
MOST_CALLS = 4096  # for each operator: every sequence length of a long context, at a few kB each


@torch_autograd.constant_when_compiled
def _has_kernels(device: torch.device, forced: str | None) -> bool:
    """Whether Triton serves this device. `forced` is there for a compiled graph to guard on."""
    if backend.backend_for(device) == "torch":
        return False
    if device.type == "cuda" and backend.why_unusable("triton"):
        build.warn_once()
    return backend.serves("triton", device)


def may_use_kernels(tensor: Any) -> bool:
    """A quick first test. False for all CPU tensors unless a back end is forced."""
    return type(tensor) in PLAIN_TYPES and (tensor.is_cuda or forced_backend() is not None)


def torch_is_quicker(tensor: Any, below: int) -> bool:
    """Whether to leave an unfused layer to torch, as one of under `below` elements is.

    The time of so small a layer is host time, and torch's own call takes about as little as any.
    The choice rests on the shape alone, so a checkpoint's recomputation makes the same one.
    """
    if type(tensor) not in PLAIN_TYPES:
        return True
    if forced_backend() is not None:
        return False
    return not tensor.is_cuda or (not torch.compiler.is_compiling() and tensor.numel() < below)


class Operator:
    """One fused operator. Subclass it, make one instance, and call that with options and inputs.

    Inputs are tensors, None or numbers, and the first is a tensor. The result is a sequence.
    """

    name: ClassVar[str]
    host: ClassVar[str]  # "module" or "module:object" that has the two host functions
    options: ClassVar[Any]  # a NamedTuple class; each distinct value is recorded apart
    inputs: ClassVar[str]  # "Tensor x, Tensor? weight, float momentum", and last maybe "*operands"
    outputs: ClassVar[int] = 1
    inductor_matches: ClassVar[bool] = False  # torch.compile does as well with the reference
    bumps_versions: ClassVar[bool] = True  # of the inputs that it writes to

    def __init__(self) -> None:
        self.calls: dict[Any, Any] = {}
        declared = self.inputs.split(",")
        self.tensor_slots = {slot for slot, each in enumerate(declared) if "Tensor" in each}
        self.custom_op: Any = custom_ops.register(self)

    def reference(self, options: Any, *inputs: Any) -> Sequence[torch.Tensor]:
        """The operator in PyTorch. It raises on bad input."""
        raise NotImplementedError

    def accepts(self, options: Any, *inputs: Any) -> bool:
        """Whether the input is valid and the kernels can serve it. If not, the reference runs."""
        raise NotImplementedError

    def dropout_p(self, options: Any) -> float:
        """The probability of dropping an element. An operator with a dropout needs a `retrace`."""
        return 0.0

    def output_places(self, options: Any) -> Sequence[int]:
        """The place of each output among the distinct ones, as one tensor may be listed twice."""
        return range(self.outputs)

    def mutated(self, options: Any) -> Sequence[int]:
        """The positions of the inputs that forward writes to. They cannot be saved."""
        return ()

    def retrace(self, options: Any, call: Retrace) -> Sequence[torch.Tensor]:
        """A differentiable function with the forward's derivatives, from what the forward saved."""
        return self.reference(options, *call.inputs)

    def __call__(self, settings: Any, *inputs: Any) -> Sequence[torch.Tensor]:
        """The outputs. Every eager call comes through here, where the self-check watches them.

        `settings` are the options, or else a plain tuple of a function `resolve` and a public
        function's own arguments. `resolve(*arguments, *inputs)` gives an operator and its options,
        which takes as long as a launch. So it runs only for settings and layouts that are new, and
        may depend on nothing else.
        """
        compiling, layouts = torch.compiler.is_compiling(), None
        if not compiling and self.calls:
            layouts = execute.layout_key(inputs)
            if recorded := self.calls.get((settings, forced_backend(), layouts)):
                return recorded(inputs)
        operator, options = self, settings
        if type(settings) is tuple:
            operator, options = settings[0](*settings[1:], *inputs)
        if not may_use_kernels(inputs[0]):
            return operator.reference(options, *inputs)
        if compiling:
            return operator._traced(options, inputs)
        forced = forced_backend()
        if _has_kernels_cached(inputs[0].device, forced):
            if layouts := layouts or execute.layout_key(inputs):
                recorded = operator._record(options, inputs)
                return self.remember((settings, forced, layouts), recorded)(inputs)
            if _watched(inputs):
                return operator._traced(options, inputs)
        return operator.reference(options, *inputs)

    def remember(self, key: Any, entry: Any) -> Any:
        """Put a recorded call in the cache, and return it."""
        if len(self.calls) >= MOST_CALLS:
            # Drop the older half at once: a dict finds its first key slowly after many removals.
            self.calls = dict(list(self.calls.items())[MOST_CALLS // 2 :])
        self.calls[key] = entry
        return entry

    @functools.cached_property
    def host_functions(self) -> Any:
        module, _, name = self.host.partition(":")
        loaded = importlib.import_module(module)
        return getattr(loaded, name) if name else loaded

    def request(
        self,
        options: Any,
        device: torch.device,
        needs: Sequence[bool] = (),
        autocast: bool = False,
        shapes_only: bool = False,
    ) -> Request:
        """What a `Recording` needs to know of a call, apart from its layouts."""
        draws = self.dropout_p(options) > 0
        mutated = self.mutated(options) if self.bumps_versions or shapes_only else ()
        host, gpu = self.host_functions, gpu_of(device)
        return Request(
            host, options, gpu, draws, tuple(mutated), shapes_only, autocast, tuple(needs)
        )

    def _serves(self, options: Any, inputs: Sequence[Any]) -> bool:
        device = inputs[0].device
        for slot, value in enumerate(inputs):
            if isinstance(value, torch.Tensor):
                if value.device != device or value.numel() == 0:
                    return False
            elif value is not None and (slot in self.tensor_slots or type(value) not in NUMBERS):
                return False
        return self.accepts(options, *inputs)

    def _record(self, options: Any, inputs: tuple[Any, ...]) -> Callable[[Any], Any]:
        def by_reference(inputs: tuple[Any, ...]) -> Sequence[torch.Tensor]:
            return self.reference(options, *inputs)

        if not self._serves(options, inputs):
            return by_reference
        device = inputs[0].device
        request = self.request(options, device, *custom_ops.circumstances(inputs))
        module, values = execute.replayer(), (*inputs, None)  # with no seed, the plan draws one
        specs = module.specs_of(values) if module else specs_of(values)
        try:
            return Call(self, request, specs, device).entry()
        except KernelError as error:
            fallback.note(f"its {self.name} kernels", error)
            return by_reference

    def _traced(self, options: Any, inputs: tuple[Any, ...]) -> Sequence[torch.Tensor]:
        """Run as one `torch.library` operator, which a compiler or a dispatch mode can see."""
        forced = forced_backend()
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        if (
            (self.inductor_matches and forced is None and torch.compiler.is_compiling())
            or torch_autograd.exporting()  # an exported program must load without fusedopt
            or torch_autograd.transforming()
            or not _has_kernels(inputs[0].device, forced)
            or not all(type(t) in PLAIN_TYPES and t.layout == torch.strided for t in tensors)
            or not self._serves(options, inputs)
        ):
            return self.reference(options, *inputs)
        try:
            return custom_ops.call(self, options, inputs)
        except KernelError as error:  # under a dispatch mode; a compiled graph raises later
            fallback.note(f"its {self.name} kernels", error)
            return self.reference(options, *inputs)


_has_kernels_cached = functools.cache(_has_kernels)


def _watched(inputs: Sequence[Any]) -> bool:
    """Whether only a dispatch mode keeps this call from being a plain one."""
    return torch_autograd.watched() and all(
        value is None or type(value) in NUMBERS or torch_autograd.holds_its_values(value)
        for value in inputs
    )
