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
from fusedopt.runtime.replay.plan import gpu_of
from fusedopt.runtime.replay.record import Recording, Request, specs_of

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

    Inputs are tensors, None or floats, and the first is a tensor. The result is a sequence.
    """

    name: ClassVar[str]
    host: ClassVar[str]  # "module" or "module:object" that has the two host functions
    options: ClassVar[Any]  # a NamedTuple class; each distinct value is recorded apart
    inputs: ClassVar[str]  # as in a torch schema: "Tensor x, Tensor? weight, float momentum"
    outputs: ClassVar[int] = 1
    inductor_matches: ClassVar[bool] = False  # torch.compile does as well with the reference
    bumps_versions: ClassVar[bool] = True  # of the inputs that it writes to

    def __init__(self) -> None:
        self.calls: dict[Any, Any] = {}
        self.takes_tensor = ["Tensor" in declared for declared in self.inputs.split(",")]
        self.custom_op: Any = custom_ops.register(self)

    def reference(self, options: Any, *inputs: Any, **noise: Any) -> Sequence[torch.Tensor]:
        """The operator in PyTorch. It raises on bad input, and takes `noise=` if it has dropout."""
        raise NotImplementedError

    def accepts(self, options: Any, *inputs: Any) -> bool:
        """Whether the input is valid and the kernels can serve it. If not, the reference runs."""
        raise NotImplementedError

    def dropout_p(self, options: Any) -> float:
        """The probability of dropping an element of the first output's layout."""
        return getattr(options, "p", 0.0)

    def mutated(self, options: Any) -> Sequence[int]:
        """The positions of the inputs that forward writes to. They cannot be saved."""
        return ()

    def retrace(self, options: Any, call: Retrace) -> Sequence[torch.Tensor]:
        """A differentiable function with the forward's derivatives, from what the forward saved."""
        noise = {} if call.noise is None else {"noise": call.noise}
        return self.reference(options, *call.inputs, **noise)

    def __call__(self, options: Any, *inputs: Any) -> Sequence[torch.Tensor]:
        if not may_use_kernels(inputs[0]):
            return self.reference(options, *inputs)
        if torch.compiler.is_compiling():
            return self._traced(options, inputs)
        if not _has_kernels_cached(inputs[0].device, forced_backend()):
            return self.reference(options, *inputs)
        values = (*inputs, None)  # no seed is given, so the plan draws one
        layouts = execute.layout_key(values)
        if layouts is None:
            return (
                self._traced(options, inputs)
                if _watched(inputs)
                else self.reference(options, *inputs)
            )
        call = self.calls.get((options, layouts))
        if call is None:
            call = self.remember((options, layouts), self._record(options, values))
        return call(values)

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

    def request(self, options: Any, device: torch.device, shapes_only: bool = False) -> Request:
        """What a `Recording` needs to know of a call, apart from its layouts."""
        draws = self.dropout_p(options) > 0
        mutated = self.mutated(options) if self.bumps_versions or shapes_only else ()
        return Request(self.host_functions, options, gpu_of(device), draws, mutated, shapes_only)

    def _serves(self, options: Any, inputs: Sequence[Any]) -> bool:
        device = inputs[0].device
        for value, takes_tensor in zip(inputs, self.takes_tensor, strict=True):
            if value is None or not takes_tensor:
                continue
            if not isinstance(value, torch.Tensor) or value.device != device or value.numel() == 0:
                return False
        return self.accepts(options, *inputs)

    def _record(self, options: Any, values: tuple[Any, ...]) -> Callable[[Any], Any]:
        def by_reference(values: tuple[Any, ...]) -> Sequence[torch.Tensor]:
            return self.reference(options, *values[:-1])

        if not self._serves(options, values[:-1]):
            return by_reference
        device = values[0].device
        needs_backward = torch.is_grad_enabled() and (
            values[0].requires_grad or any(getattr(v, "requires_grad", False) for v in values)
        )
        module = execute.replayer()
        specs = module.specs_of(values) if module else specs_of(values)
        recording = Recording(self.request(options, device), specs, needs_backward)
        try:
            return Call(self, recording, device).entry(needs_backward)
        except execute.KernelError as error:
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
        except execute.KernelError as error:  # under a dispatch mode; a compiled graph raises later
            fallback.note(f"its {self.name} kernels", error)
            return self.reference(options, *inputs)


_has_kernels_cached = functools.cache(_has_kernels)


def _watched(inputs: Sequence[Any]) -> bool:
    """Whether only a dispatch mode keeps this call from being a plain one."""
    return torch_autograd.watched() and all(
        value is None or type(value) is float or torch_autograd.holds_its_values(value)
        for value in inputs
    )
