"""torch's dispatch modes, which see each ATen operator that runs. Their home is private."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves as leaves
from torch.utils._pytree import tree_map_only as map_leaves

__all__ = [
    "DispatchMode",
    "leaves",
    "map_leaves",
    "name_of",
    "returns_one_tensor",
    "without_modes",
    "written_by",
]

without_modes = _disable_current_modes  # a context in which the modes that are on see nothing


class DispatchMode(TorchDispatchMode):
    """A mode whose `see` runs each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports Dynamo at the first operator, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.see(func, args, kwargs or {})

    def see(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def name_of(operator: Any) -> str:
    """An operator's name without its namespace and overload, such as `mul`."""
    return operator.overloadpacket.__name__


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The tensors that this call changes in place."""
    for at, declared in enumerate(operator._schema.arguments):
        if declared.alias_info is not None and declared.alias_info.is_write:
            given = args[at] if at < len(args) else kwargs.get(declared.name)
            yield from (tensor for tensor in leaves(given) if tensor is not None)


def returns_one_tensor(operator: Any) -> bool:
    return [str(result.type) for result in operator._schema.returns] == ["Tensor"]
