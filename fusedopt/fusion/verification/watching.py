"""Sees which kernels a forward pass launches, and which norms and rotations torch still runs.

It adds no hook, since a hook turns chains off. Decomposed code is recognized by its operators
alone, with nothing of `fuse`'s own analysis, so it can contradict the report.
"""

import inspect
import re
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedopt.fusion.findings import NORM, ROTARY
from fusedopt.runtime.compat import torch_dispatch

_NORMS = re.compile(r"(layer|rms|batch|group|instance)_norm(?!_(stats|gather|update))")
_KEEP_THEIR_ROLE = "clone", "_to_copy", "clamp", "clamp_min"


def _role(name: str, args: Sequence[Any], roles: list[str | None]) -> str | None:
    """What an operator's result is, from what its tensors are. NORM and ROTARY are findings."""
    first, both = roles[0], set(roles[:2]) if len(roles) > 1 else set()
    if _NORMS.search(name) or (name in ("rsqrt", "sqrt", "pow") and first == "variance"):
        return NORM
    if name in _KEEP_THEIR_ROLE or (name == "add" and first == "variance"):
        return first
    if name in ("var", "var_mean") or (name == "mean" and first == "square"):
        return "variance"
    if name == "std":
        return NORM
    if name == "pow" and type(args[1]) in (int, float) and args[1] == 2:
        return "square"
    if name == "mul" and args[0] is args[1]:
        return "square"
    if name == "mul" and "pairs" in roles and args[0].is_complex():
        return ROTARY
    if name == "mul":
        return "swapped product" if "swapped" in roles else "product"
    if name in ("add", "sub") and both == {"product", "swapped product"}:
        return ROTARY
    if name in ("add", "sub") and both == {"product"}:
        return ROTARY if args[0].dim() > 3 and args[0].shape[-1] == 2 else "mixed"
    if name == "sum" and first == "product" and args[0].dim() > 3 and args[0].shape[-2:] == (2, 2):
        return ROTARY
    if name in ("cat", "stack"):
        return ROTARY if roles.count("mixed") > 1 else "swapped" if "negated" in roles else None
    if name == "copy_" and roles[-1] == "mixed":
        return ROTARY if first == "half filled" else "half filled"
    names = {"neg": "negated", "flip": "swapped", "roll": "swapped", "view_as_complex": "pairs"}
    return names.get(name)


class Watcher(torch_dispatch.DispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {id(module): name for name, module in model.named_modules()}
        self.kernels: dict[str, list[str]] = defaultdict(list)
        self.in_torch: dict[str, list[str]] = defaultdict(list)
        self.roles: Any = weakref.WeakKeyDictionary()  # by storage, so that views share them

    def see(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result, name = operator(*args, **kwargs), torch_dispatch.name_of(operator)
        if operator.namespace == "fusedopt":
            self.kernels[self._running_module()].append(name)
        elif inputs := _storages_in(args):
            role = _role(name.rstrip("_") if name != "copy_" else name, args, self._roles(inputs))
            if role in (NORM, ROTARY):
                self.in_torch[self._running_module()].append(str(role))
            for storage in _storages_in(result)[:1] if role else ():
                self.roles[storage] = role
        return result

    def _roles(self, storages: Sequence[Any]) -> list[str | None]:
        return [self.roles.get(storage) for storage in storages]

    def _running_module(self) -> str:
        """The name of the innermost module that has a method on the stack."""
        frame = inspect.currentframe()
        while frame:
            parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            owner = frame.f_locals.get("self") if "self" in parameters else None
            if id(owner) in self.names:
                return self.names[id(owner)]
            frame = frame.f_back
        return ""


def _storages_in(tree: Any) -> list[Any]:
    tensors = (leaf for leaf in torch_dispatch.leaves(tree) if isinstance(leaf, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
