"""Runs one of torch's CPU kernels on the simulated card's memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simulated_gpu.device import address_space

CPU = torch.device("cpu")
FIRST_ADDRESS, ADDRESSES, HOST_ADDRESS = address_space()
TAKE_CPU_TENSORS = {"index", "index_put_", "_index_put_impl_", "_unsafe_index"}


class MixedDevicesError(RuntimeError):
    pass


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of a value, or of all that its lists and tuples hold."""
    if isinstance(value, (list, tuple)):
        mapped = [each(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def below_dispatch(function: Callable) -> Callable:
    """Hides a function's own use of torch from autograd, autocast, modes and the profiler."""

    def hidden(*args: Any, **kwargs: Any) -> Any:
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            if not torch.autograd._profiler_enabled():
                return function(*args, **kwargs)
            torch.autograd._enable_record_function(False)
            try:
                return function(*args, **kwargs)
            finally:
                torch.autograd._enable_record_function(True)

    return hidden


def _over_bytes(start: int, size: int, dtype: torch.dtype) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(HOST_ADDRESS + start, CPU, size)
    return torch.empty(0, dtype=dtype, device=CPU).set_(storage)


@functools.cache
def _all_memory(dtype: torch.dtype) -> Tensor:
    return _over_bytes(0, ADDRESSES, dtype)


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes. Like a GPU's graph, it does not keep them allocated."""
    start, dtype = tensor.data_ptr() - FIRST_ADDRESS, tensor.dtype
    if start < 0:
        if tensor.numel() and not tensor._is_zerotensor():
            raise RuntimeError(
                "The tensor has a non-zero number of elements, but its data is not allocated yet."
            )
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=CPU).zero_()
    twin = _all_memory(dtype).as_strided(tensor.shape, tensor.stride(), start // dtype.itemsize)
    if tensor.is_conj() or tensor.is_neg():
        torch._C._set_conj(twin, tensor.is_conj())
        torch._C._set_neg(twin, tensor.is_neg())
    return twin


def _confine(twin: Tensor, tensor: Tensor) -> None:
    """An `out` argument may be resized, and must not grow into its neighbours."""
    storage = tensor.untyped_storage()
    own = _over_bytes(storage.data_ptr() - FIRST_ADDRESS, storage.nbytes(), tensor.dtype)
    twin.set_(own.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


class Operator:
    """An operator's overload, with what its schema says worked out once."""

    def __init__(self, name: str) -> None:
        self.name, _, overload = name.partition(".")
        self.overload = getattr(getattr(torch.ops.aten, self.name), overload or "default")
        self.schema, self.label = self.overload._schema, str(self.overload).encode()
        arguments = self.schema.arguments
        self.argument_names = [argument.name for argument in arguments]
        written = [each for each in arguments if each.alias_info and each.alias_info.is_write]
        self.written = [argument.name for argument in written]
        self.outs = [argument.name for argument in written if argument.kwarg_only]
        self.writes_first = bool(written) and self.written[0] == self.argument_names[0]
        tags = self.overload.tags
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.shape_needs_values = (
            torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
        )
        self.takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)
        self._tensor_places = [
            place
            for place, argument in enumerate(arguments)
            if str(argument.type) == "Tensor" and not argument.kwarg_only
        ]

    def named(self, args: tuple, kwargs: dict) -> dict[str, Any]:
        return dict(zip(self.argument_names, args, strict=False)) | kwargs

    def with_numbers_wrapped(self, args: tuple) -> tuple:
        """torch hands a Python kernel the number that a tensor only wraps. Few take it back."""
        for place in self._tensor_places:
            if isinstance(number := args[place], (int, float, complex)):
                dtype = torch.result_type(tensors_in(args)[-1], number)
                wrapped = torch.tensor(number, dtype=dtype, device=CPU)
                args = (*args[:place], wrapped, *args[place + 1 :])
        return args


class HostCall:
    """The arguments of one call, moved to the host."""

    def __init__(self, operator: Operator, args: tuple, kwargs: dict) -> None:
        self.operator = operator
        if not operator.takes_numbers:
            args = operator.with_numbers_wrapped(args)
        self.originals: dict[int, Tensor] = {}  # by the id of each one's twin
        self.generator: torch.Generator | None = None
        self._devices: set[int] = set()  # the CPU is -1
        self.args = [self._moved(value) for value in args]
        self.kwargs = {name: self._moved(value) for name, value in kwargs.items()}
        if operator.writes_first and isinstance(args[0], Tensor):
            self._devices.add(args[0].get_device())
        if len(self._devices) != 1:
            found = [f"cuda:{index}" if index >= 0 else "cpu" for index in sorted(self._devices)]
            raise MixedDevicesError(
                "Expected all tensors to be on the same device, "
                f"but found {' and '.join(found)} in {operator.overload}"
            )
        (self.device_index,) = self._devices
        for name in operator.outs:
            for twin in tensors_in(self.kwargs[name]):
                if twin.numel():
                    _confine(twin, self.originals[id(twin)])

    def _moved(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cuda:
                if value.dim() and self.operator.name not in TAKE_CPU_TENSORS:
                    self._devices.add(-1)
                return value
            twin = on_host(value)
            self.originals[id(twin)] = value
            self._devices.add(value.get_device())
            return twin
        if isinstance(value, (list, tuple)):
            return [self._moved(item) for item in value]
        if isinstance(value, torch.device):
            if not self._devices:
                index = torch._C._cuda_getDevice() if value.index is None else value.index
                self._devices.add(index)
            return CPU
        if isinstance(value, torch.Generator):
            self.generator = value
            return None
        return value

    def run(self, compute: Callable) -> Any:
        if not self.operator.random:
            return compute(*self.args, **self.kwargs)
        # The CPU's generator draws, in a state that only the GPU's decides. A capture's
        # draws do not matter, since it is undone.
        before = torch.default_generator.get_state()
        if not torch._C._cuda_isCurrentStreamCapturing():
            generator = self.generator or torch.cuda.default_generators[self.device_index]
            offset = generator.get_offset()
            generator.set_offset(offset + 4)
            torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
        try:
            return compute(*self.args, **self.kwargs)
        finally:
            torch.default_generator.set_state(before)
