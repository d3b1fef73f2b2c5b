"""`fuse` and `unfuse`."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from torch import nn

from fusedopt.fusion import exclusion, instances
from fusedopt.fusion.analysis import patches
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.findings import is_excluded
from fusedopt.fusion.report import NOT_THE_MODEL, Report
from fusedopt.fusion.reporting import Outcome, make_report
from fusedopt.fusion.runtime import subclasses
from fusedopt.runtime import build, cold_start


def fuse(
    model: nn.Module,
    *,
    linear_loss: bool = False,
    exclude: exclusion.Choice | Iterable[exclusion.Choice] | None = None,
) -> Report:
    """Make a model run its norms, activations, dropouts and loss on fused kernels, in place.

    It rewrites each module's ``forward``, so that a run of elementwise work and the norm beside it,
    such as ``relu(norm(x) + residual)``, is one kernel each way. So is a rotary embedding. The
    model computes what it did, but for rounding and for dropout's random masks, which
    :func:`verify` checks. Parameters, children, hooks and ``state_dict`` keys stay as they are, and
    so does any module that cannot be fused safely.

    Call it before ``torch.compile``, ``fully_shard`` and ``accelerator.prepare``, and again after
    you change the model's structure. On a CPU, torch's own layers keep running.

    Args:
        model: The model to change. It may be on any device, also ``meta``.
        linear_loss: Whether a language model that is in training mode and is given labels computes
            its head and its loss together. That saves the logits' memory, and the output's
            ``logits`` is then ``None``.
        exclude: Modules to leave as they are, with all that is inside them. Give one or a list of:
            a name from ``model.named_modules()``, a pattern for such names (``"*.mlp"``, or a
            compiled regular expression), a class, or a module. They stay excluded in copies, in
            pickles and in later calls, until a call gives another ``exclude``.

    Returns:
        A report of what was fused, what was missed and why. It is not the model, so do not write
        ``model = fuse(model)``.

    Raises:
        TypeError: If ``model`` is not a ``torch.nn.Module``.
        ValueError: If a name, a pattern or a module in ``exclude`` matches nothing in the model.

    Example:
        >>> import fusedopt
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        >>> print(fusedopt.fuse(model))
        Fused 1 of 4 modules, and 2 more as parts of their runs
             1 x Sequential: bias + batch_norm + relu
        Left as they were (nothing to fuse)
          1 x Conv2d
    """
    modules = dict(_children_first("", checked(model), set()))
    before = [(m, instances.fusion_of(m), is_excluded(m)) for m in modules.values()]
    excluded = None if exclude is None else exclusion.chosen(model, exclude)
    cold_start.begin(model.parameters(), build.module_names())
    try:
        for module in modules.values() if excluded is not None else ():
            exclusion.mark(module, id(module) in (excluded or ()))
        return make_report(modules, _fuse_all(modules, linear_loss), linear_loss)
    except BaseException:
        for module, fusion, was_excluded in before:
            instances.set_fusion(module, fusion)
            exclusion.mark(module, was_excluded)
        raise


def _fuse_all(modules: dict[str, nn.Module], linear_loss: bool) -> dict[str, Outcome]:
    compared = _compared_classes(modules.values())

    def fuse_one(module: nn.Module) -> Outcome:
        is_compared = subclasses.original_class(module) in compared
        if is_compared or is_excluded(module):
            instances.unfuse_module(module)
        if is_compared:
            return "the model's code tests for its exact class"
        try:
            return instances.fuse_module(module, linear_loss)
        except CannotFuse as reason:
            return str(reason)

    outcomes = {name: fuse_one(module) for name, module in modules.items()}
    changed = _share_classes(modules.values())
    for name, module in modules.items():
        edited = getattr(outcomes[name], "methods", None)
        if edited and any(id(inner) in changed for inner in module.modules()):
            outcomes[name] = fuse_one(module)  # its guards name the classes of those inside it
    return outcomes


def _compared_classes(modules: Iterable[nn.Module]) -> set[type]:
    """The classes that the model may test with `type(...) is`, and that so must stay unfused."""
    compared: set[type] = set()
    by_class = defaultdict(list)
    for module in modules:
        by_class[subclasses.original_class(module)].append(module)
    for cls, members in by_class.items():
        with contextlib.suppress(Exception):  # fusing the module meets it again, and reports it
            compared.update(patches.compared_classes(members, cls))
    return compared


def _share_classes(modules: Collection[nn.Module]) -> set[int]:
    """Give a fused class to all modules of its original class, even those with nothing to fuse.

    FSDP's wrap policies find layers by class, so one class must not split into two. Returns the
    ids of the modules that were changed.
    """
    fused = {subclasses.original_class(m): type(m) for m in modules if subclasses.is_fused(m)}
    idle = [m for m in modules if type(m) in fused]
    for module in idle:
        instances.set_fusion(module, instances.Fusion(fused[type(module)], {}))
    return set(map(id, idle))


def unfuse(model: nn.Module) -> None:
    """Undo :func:`fuse`, in place: every module gets its own class and methods back.

    Call it before ``torch.jit.script``, static quantization or another tool that matches exact
    classes. Parameters and buffers keep their values, and a model that is not fused is unchanged.

    Args:
        model: The model to change.

    Raises:
        TypeError: If ``model`` is not a ``torch.nn.Module``.

    Example:
        >>> import fusedopt
        >>> from torch import nn
        >>> norm = nn.LayerNorm(8)
        >>> report = fusedopt.fuse(norm)
        >>> type(norm) is nn.LayerNorm
        False
        >>> fusedopt.unfuse(norm)
        >>> type(norm) is nn.LayerNorm
        True
    """
    for module in checked(model).modules():
        instances.unfuse_module(module)
        exclusion.mark(module, False)


def checked(model: nn.Module) -> nn.Module:
    if isinstance(model, Report):
        raise TypeError(f"expected a torch.nn.Module, but got a report. {NOT_THE_MODEL}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return model


def _children_first(
    name: str, module: nn.Module, seen: set[int]
) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, after its children, since a parent's guards name their final classes."""
    if id(module) not in seen:
        seen.add(id(module))
        for key, child in module.named_children():
            yield from _children_first(f"{name}.{key}" if name else key, child, seen)
        yield name, module
