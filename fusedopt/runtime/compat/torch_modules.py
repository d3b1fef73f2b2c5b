"""What `fuse` reads of a module's private tables of children, parameters and hooks.

The tables are read in place, since `Module.__getattr__` takes ten times as long. Rewritten code
calls some of these functions on every forward pass, so Dynamo must be able to trace them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from fusedopt.runtime.compat.torch_checkpoint import HOOKED, note_hook, was_hooked

CHILDREN = "_modules"  # the attribute that maps names to children, for use in generated code
PARAMETERS, BUFFERS = "_parameters", "_buffers"
MEMBER_TABLES = PARAMETERS, BUFFERS, CHILDREN  # in the order in which `Module.__getattr__` looks
# Private functions that models call in `forward`, and that only check or log.
DIAGNOSTICS = tuple(
    filter(None, [getattr(torch, "_assert", None), getattr(torch._C, "_log_api_usage_once", None)])
)
# What `is_plain` looks at in a module's `__dict__`, for csrc/host/tape.h.
HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
REPLACEMENTS = "forward", "_compiled_call_impl"
_HOOKS = "forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this includes repeated children and those that are None."""
    return module._modules


def members(module: nn.Module) -> dict[str, Any]:
    """What `Module.__getattr__` finds: the parameters, the buffers and the children."""
    return module._modules | module._buffers | module._parameters


def is_parameter(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter, or a view of one."""
    return type(tensor) is nn.Parameter or type(tensor._base) is nn.Parameter


def has_state(module: nn.Module) -> bool:
    """False for a module that is being unpickled and still waits for its `__setstate__`."""
    return CHILDREN in vars(module)


def copy_without_parameters(module: nn.Module, cls: type) -> Any:
    """A shallow copy as an instance of `cls`, on which plain tensors can replace the parameters."""
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(module), _parameters={})
    return twin


def weights_and_biases(linears: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """A bias is None if the layer has none, and False if it is not a registered parameter."""
    weights, biases = [], []
    for linear in linears:
        weights.append(linear._parameters["weight"])
        biases.append(linear._parameters.get("bias", False))
    return weights, biases


def no_global_hooks() -> bool:
    """Whether no hook is registered for all modules."""
    if (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        note_hook(None)
        return False
    return not (HOOKED and was_hooked(None))


def is_plain(module: Any, cls: type[Any]) -> bool:
    """Whether calling the module would run the `forward` of this class and nothing else."""
    if type(module) is not cls:
        return False
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl
    ):
        note_hook(module)
        return False
    return not (HOOKED and was_hooked(module))


def is_plain_matmul(module: Any, cls: type[Any]) -> bool:
    """`is_plain`, and with an ordinary weight. A tensor subclass might bypass autocast's cast."""
    return is_plain(module, cls) and type(module._parameters.get("weight")) is nn.Parameter


@functools.cache
def why_unusable() -> str | None:
    """Why `fuse` cannot read this torch's modules, or None if it can."""
    try:
        understood = _tables_are_in_use()
    except (AttributeError, KeyError) as error:
        return f"this version of torch lacks a private name that fuse needs: {error}"
    return None if understood else "this version of torch keeps hooks where fuse does not look"


def _tables_are_in_use() -> bool:
    module, child, weight = nn.Module(), nn.Module(), nn.Parameter(torch.empty(0, device="cpu"))
    module.child, module.weight = child, weight
    state = vars(module)
    found = [state[CHILDREN]["child"] is child, state["_parameters"]["weight"] is weight]
    found.append(is_plain(module, nn.Module))
    no_global_hooks()
    for kind in _HOOKS:
        watched = nn.Module()
        getattr(watched, f"register_{kind}")(print)
        found.append(not is_plain(watched, nn.Module))
        # Registering a hook for all modules would reach other threads, and has a lasting effect.
        register = getattr(torch_module, f"register_module_{kind}")
        found.append(f"_global_{kind.removeprefix('full_')}s" in register.__code__.co_names)
    return all(found)
