"""`fuse`, `unfuse` and the report."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn

from fusedopt.fusion import instances as classes
from fusedopt.fusion import subclasses
from fusedopt.fusion.analysis import patches
from fusedopt.fusion.analysis.source import Unreadable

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

    Parameters, children, hooks and `state_dict` keys stay as they are, and so does any module that
    cannot be fused safely: the report says why.
    With `linear_loss`, a language model that is in training mode and is given labels computes its
    head and loss together, and returns None for its logits.
    """
    modules = dict(_children_first("", _checked(model), set()))
    before = [(module, classes.fusion_of(module)) for module in modules.values()]
    try:
        return _fuse_all(modules, linear_loss)
    except BaseException:
        for module, fusion in before:
            classes.set_fusion(module, fusion)
        raise


def _fuse_all(modules: dict[str, nn.Module], linear_loss: bool) -> Report:
    report, compared = Report(), _compared_classes(modules.values())

    def fuse_one(name: str) -> None:
        module = modules[name]
        report.class_names[name] = type(module).__name__
        try:
            if subclasses.original_class(module) in compared:
                classes.unfuse_module(module)
                raise Unreadable("the model's code tests for its exact class")
            if chains := classes.fuse_module(module, linear_loss):
                report.fused[name] = chains
            else:
                report.left[name] = NOTHING
        except Unreadable as reason:
            report.fused.pop(name, None)
            report.left[name] = str(reason)

    for name in modules:
        fuse_one(name)
    changed = _share_classes(modules.values())
    for name in list(report.fused):
        if any(id(inner) in changed for inner in modules[name].modules()):
            fuse_one(name)  # its guards name the classes of the modules inside it
    return report


def _compared_classes(modules: Iterable[nn.Module]) -> set[type]:
    compared: set[type] = set()
    by_class = defaultdict(list)
    for module in modules:
        by_class[subclasses.original_class(module)].append(module)
    for cls, instances in by_class.items():
        with contextlib.suppress(Exception):  # the module's own analysis reports it
            compared.update(patches.compared_classes(instances, cls))
    return compared


def _share_classes(modules: Collection[nn.Module]) -> set[int]:
    """Modules that shared a class still must, since wrap policies find layers by it.

    So those with nothing to fuse get their relatives' class. Returns their ids.
    """
    fused = {subclasses.original_class(m): type(m) for m in modules if subclasses.is_fused(m)}
    idle = [m for m in modules if type(m) in fused]
    for module in idle:
        classes.set_fusion(module, classes.Fusion(fused[type(module)], {}))
    return set(map(id, idle))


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
