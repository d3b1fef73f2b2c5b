"""What `fuse` asks of torch's private hook tables. Dynamo traces the guards too."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from fusedopt.runtime.compat.torch_checkpoint import HOOKED, note_hook, was_hooked

_HOOKS = "forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"


def unobserved() -> bool:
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


def plain(module: Any, cls: type[Any]) -> bool:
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
    found = [state["_modules"]["child"] is child, state["_parameters"]["weight"] is weight]
    found.append(plain(module, nn.Module))
    unobserved()
    for kind in _HOOKS:
        watched = nn.Module()
        getattr(watched, f"register_{kind}")(print)
        found.append(not plain(watched, nn.Module))
        # Registering a hook for all modules would reach other threads, and has a lasting effect.
        register = getattr(torch_module, f"register_module_{kind}")
        found.append(f"_global_{kind.removeprefix('full_')}s" in register.__code__.co_names)
    return all(found)
