"""`fuse`, `unfuse` and the report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from fusedopt.fusion import classes
from fusedopt.fusion.source import Unreadable

NOTHING = "nothing to fuse"


@dataclass
class Report:
    """What `fuse` did to each module, by its name in `named_modules()`. Print it for a summary."""

    fused: dict[str, list[str]] = field(default_factory=dict)  # the chains in its code
    left: dict[str, str] = field(default_factory=dict)  # why it is as it was
    class_names: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        chains = Counter(
            (self.class_names[name], chain) for name, found in self.fused.items() for chain in found
        )
        lines = [f"Fused {len(self.fused)} of {len(self.class_names)} modules"]
        lines += [f"  {count:>4} x {cls}: {chain}" for (cls, chain), count in chains.items()]
        for reason in dict.fromkeys(self.left.values()):
            kinds = Counter(self.class_names[n] for n, why in self.left.items() if why == reason)
            lines.append(f"Left as they were ({reason})")
            lines.append("  " + ", ".join(f"{count} x {cls}" for cls, count in kinds.items()))
        return "\n".join(lines)

    __repr__ = __str__


def fuse(model: nn.Module, *, linear_loss: bool = False) -> Report:
    """Make a model run its norms, activations, dropouts and loss on fused kernels, in place.

    Only classes change: parameters, children, hooks and `state_dict` keys stay as they are.
    With `linear_loss`, a language model that is in training mode and is given labels never holds
    all of its logits, and returns None for them.
    """
    modules = list(_children_first("", _checked(model), set()))
    before, report = [type(module) for _, module in modules], Report()
    try:
        for name, module in modules:
            report.class_names[name] = type(module).__name__
            try:
                if chains := classes.fuse_module(module, linear_loss):
                    report.fused[name] = chains
                else:
                    report.left[name] = NOTHING
            except Unreadable as reason:
                report.left[name] = str(reason)
    except BaseException:
        for (_, module), cls in zip(modules, before, strict=True):
            classes.set_class(module, cls)
        raise
    return report


def unfuse(model: nn.Module) -> None:
    """Give every module of a model its own class back."""
    for module in _checked(model).modules():
        classes.unfuse_module(module)


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return model


def _children_first(
    name: str, module: nn.Module, seen: set[int]
) -> Iterator[tuple[str, nn.Module]]:
    """A parent's checks name its children's classes, so those must be final."""
    if id(module) not in seen:
        seen.add(id(module))
        for key, child in module.named_children():
            yield from _children_first(f"{name}.{key}" if name else key, child, seen)
        yield name, module
