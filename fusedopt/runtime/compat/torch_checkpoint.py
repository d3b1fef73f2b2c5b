"""Tells which modules had hooks in a forward pass that a checkpoint repeats.

Without `use_reentrant`, the repeat must save the same tensors. So a run that a hook has turned
off must stay off there, although the hook may be gone by then.
"""

import weakref
from typing import Any

import torch

# For the id of a module, or of None for hooks on all modules: the ids of checkpoint's frames.
HOOKED: dict[int, set[int]] = {}


def _frame(variable: str) -> Any:
    """A closure variable of the innermost checkpoint's pack hook. None outside a checkpoint.

    The hook holds its frame as `frame` in the forward pass, and weakly as `target_frame_ref` in the
    repeat. If torch renames these, its own check refuses a repeat that takes another path.
    """
    try:
        pack: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)[0]
        pack = getattr(pack, "__wrapped__", pack)
        if pack.__module__ != "torch.utils.checkpoint":
            return None
        return pack.__closure__[pack.__code__.co_freevars.index(variable)].cell_contents
    except (AttributeError, TypeError, ValueError):
        return None


def note_hook(module: Any) -> None:
    """Record that the module has a hook, if a checkpoint's forward pass is running."""
    if not torch.compiler.is_compiling() and (frame := _frame("frame")) is not None:
        frames = HOOKED.setdefault(id(module), set())
        if id(frame) not in frames:
            frames.add(id(frame))
            weakref.finalize(frame, _forget, id(module), id(frame))


def _forget(module: int, frame: int) -> None:
    frames = HOOKED.get(module, set())
    frames.discard(frame)
    if not frames:
        HOOKED.pop(module, None)


def was_hooked(module: Any) -> bool:
    """Whether this is the repeat of a forward pass in which the module had a hook."""
    if torch.compiler.is_compiling() or id(module) not in HOOKED:
        return False
    reference = _frame("target_frame_ref")
    return reference is not None and id(reference()) in HOOKED.get(id(module), ())
