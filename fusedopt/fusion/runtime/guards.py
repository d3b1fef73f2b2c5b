"""The checks that rewritten code makes on every call. Dynamo traces them too."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedopt.fusion.runtime.deferred import Deferred
from fusedopt.integrations.peft import LORA_LAYERS
from fusedopt.integrations.transformers_models import CONV1D
from fusedopt.runtime.backend import forced_backend
from fusedopt.runtime.compat.torch_modules import is_plain, no_global_hooks

MATMULS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
TAKE_DEFERRED: set[Callable[..., Any]] = set()
FOLLOWED: set[Callable[..., Any]] = set()
_Function = TypeVar("_Function", bound=Callable[..., Any])


def takes_deferred(function: _Function) -> _Function:
    """Mark a guard that changes nothing, and reads only the shape, type and device of a tensor."""
    TAKE_DEFERRED.add(function)
    return function


def followed(function: _Function) -> _Function:
    """Mark a function whose operations are deferred as those of a model's own helpers are."""
    FOLLOWED.add(function)
    return function


@takes_deferred
def can_fuse_in_eager(x: Any) -> bool:
    """Whether a pattern that starts from `x` should run fused."""
    return uses_kernels(x) and no_global_hooks()


@takes_deferred
def uses_kernels(x: Any) -> bool:
    """On a CPU torch's layers are best, and under `torch.compile` Inductor fuses them itself."""
    if type(x) is Deferred:
        return x.value is None or uses_kernels(x.value)
    if type(x) is not Tensor or x.is_nested:
        return False
    return forced_backend() is not None or (x.is_cuda and not is_compiling())


def is_matmul(cls: type) -> bool:
    return cls in MATMULS or (cls.__module__, cls.__name__) == CONV1D


def makes_new_tensor(module: Any) -> bool:
    """Whether the module returns a tensor to which nothing else has a reference."""
    cls = type(module)
    return (is_matmul(cls) or cls.__module__ == LORA_LAYERS) and is_plain(module, cls)


def defined_by_torch(function: Any, name: str | None = None) -> bool:
    """Whether torch itself defined this function, and under this name if one is given."""
    home = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    own = isinstance(function, BuiltinFunctionType) or home.startswith("torch.")
    return own and name in (None, function.__name__)
