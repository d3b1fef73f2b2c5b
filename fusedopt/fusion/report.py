"""What `fuse` returns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

NOT_THE_MODEL = (
    "fusedopt.fuse(model) changes the model in place and returns a report. "
    "Write `fusedopt.fuse(model)`, not `model = fusedopt.fuse(model)`, and go on using `model`."
)


@dataclass
class Report:
    """What :func:`~fusedopt.fuse` did to each module. Print it for a summary.

    Each key is a module's name in ``model.named_modules()``, so the model's own is ``""``. A report
    is not the model: calling it, or asking it for ``parameters()`` or the like, raises an error.

    Attributes:
        fused (dict[str, list[str]]): For each module that was changed, the chains of layers that
            now run as one operator.
        left (dict[str, str]): For each other module, the reason why it was left as it was.
        class_names (dict[str, str]): For each module, the name of its class.

    Example:
        >>> import fusedopt
        >>> from torch import nn
        >>> report = fusedopt.fuse(nn.Sequential(nn.BatchNorm1d(8), nn.ReLU()))
        >>> report.fused[""]
        ['batch_norm + relu']
        >>> report.left
        {'1': 'nothing to fuse'}
    """

    fused: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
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

    if not TYPE_CHECKING:  # or type checkers would accept any call and any attribute

        def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
            raise TypeError(f"A report cannot be called. {NOT_THE_MODEL}")

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"A report has no attribute {name!r}. {NOT_THE_MODEL}")
