"""The checks that rewritten code makes on every call. Dynamo traces them too."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedopt.runtime.backend import forced_backend
from fusedopt.runtime.compat.torch_modules import plain, unobserved

MATMULS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def ready(x: Any) -> bool:
    """Whether a chain that starts from `x` should run fused. On a CPU, torch's layers are best."""
    return (
        type(x) is Tensor
        and (x.is_cuda or forced_backend() is not None)
        and not x.is_nested
        and unobserved()
    )


def ready_in_eager(x: Any) -> bool:
    """For chains that Inductor fuses itself, also across blocks and with cheaper launches."""
    return ready(x) and (not is_compiling() or forced_backend() is not None)


def keeps_own_layout(x: Any) -> bool:
    """`ready` but for hooks. A channel norm's layout may not be torch's, and sets later masks."""
    return type(x) is Tensor and (x.is_cuda or forced_backend() is not None) and not x.is_nested


def draws_own_masks(x: Any) -> bool:
    """`ready_in_eager` but for hooks, which must not change a dropout's mask."""
    if type(x) is not Tensor or x.is_nested:
        return False
    return forced_backend() is not None or (x.is_cuda and not is_compiling())


def casts_input(module: Any, cls: type) -> bool:
    """Whether autocast is what first touches this matmul's input."""
    return plain(module, cls) and type(module._parameters.get("weight")) is torch.nn.Parameter


def is_matmul(cls: type) -> bool:
    return cls in MATMULS or (cls.__module__, cls.__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def makes_new_tensor(module: Any) -> bool:
    """Whether nobody else holds what the module returns. It stays so under a LoRA adapter."""
    cls = type(module)
    return (is_matmul(cls) or cls.__module__ == "peft.tuners.lora.layer") and plain(module, cls)
