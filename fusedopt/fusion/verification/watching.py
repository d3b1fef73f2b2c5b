"""Sees which kernels a forward pass launches, and which norms and rotations torch still runs.

It adds no hook, since a hook ends a run. Decomposed code is recognized by its operators
alone, with nothing of `fuse`'s own analysis, so it can contradict the report.
"""

import inspect
import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedopt.fusion.deferral import programs
from fusedopt.fusion.findings import NORM, ROTARY
from fusedopt.fusion.reporting import is_norm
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
    if name in ("flip", "roll") and args[-1] in ([-1], [args[0].dim() - 1]):
        return "swapped"
    return {"neg": "negated", "view_as_complex": "pairs"}.get(name)


class Watcher(torch_dispatch.DispatchMode):
    def __init__(self, model: nn.Module) -> None:
        """The model must have the parameters that it will run with."""
        super().__init__()
        self.kernels: dict[str, list[str]] = defaultdict(list)
        self.in_torch: dict[str, list[str]] = defaultdict(list)
        self.modules = dict(model.named_modules())
        self.names = {id(module): name for name, module in self.modules.items()}
        # These three are by storage, so that views share their entries.
        self.roles: Any = weakref.WeakKeyDictionary()
        self.owners: Any = weakref.WeakKeyDictionary()  # of parameters, and of their casts
        self.makers: Any = weakref.WeakKeyDictionary()  # the last layer that a tensor came through
        for name, parameter in model.named_parameters():
            self.owners |= dict.fromkeys(_storages_in(parameter), name.rpartition(".")[0])

    def see(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result, name = operator(*args, **kwargs), torch_dispatch.name_of(operator)
        inputs, outputs = _storages_in(args), _storages_in(result)
        owners = [self.owners[storage] for storage in inputs if storage in self.owners]
        makers = [self.makers[storage] for storage in inputs if storage in self.makers]
        if operator.namespace == "fusedopt":
            self.kernels[self._place(owners, makers)].append(name)
        elif inputs:
            roles = [self.roles.get(storage) for storage in inputs]
            role = _role(name if name == "copy_" else name.rstrip("_"), args, roles)
            if role in (NORM, ROTARY):
                self.in_torch[self._place(owners, makers)].append(str(role))
            self.roles |= dict.fromkeys(outputs[:1] if role else (), role)
        if owners and len(owners) == len(inputs):
            self.owners |= dict.fromkeys(outputs, owners[0])
        elif owners or makers:
            self.makers |= dict.fromkeys(outputs, (owners or makers)[-1])
        return result

    def _place(self, owners: list[str], makers: list[str]) -> str:
        """The module to which an operator's work belongs.

        That is the innermost one with a method on the stack, unless the work was deferred. Then it
        is the norm whose weight it reads, or else the module around the layers that feed it.
        """
        running, deferred = self._running_module()
        if not deferred or not (owners or makers):
            return running
        norm = next((name for name in owners if is_norm(self.modules[name])), None)
        paths = [name.split(".")[:-1] for name in (*owners, *makers)]
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        return ".".join(parts[0] for parts in shared) if norm is None else norm

    def _running_module(self) -> tuple[str, bool]:
        """Its name, and whether it is the tape that has called the operator."""
        frame, deferred = inspect.currentframe(), False
        while frame:
            parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            owner = frame.f_locals.get("self") if "self" in parameters else None
            if id(owner) in self.names:
                return self.names[id(owner)], deferred
            deferred |= frame.f_globals.get("__package__") == programs.__name__
            frame = frame.f_back
        return "", deferred


def _storages_in(tree: Any) -> list[Any]:
    tensors = (leaf for leaf in torch_dispatch.leaves(tree) if isinstance(leaf, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
