"""Finds the weights of a model's hidden layers, which Muon updates, from its structure.

Where the structure leaves a doubt, a parameter is left out: AdamW can train any tensor.
"""

import enum
import re
from collections.abc import Collection, Iterator

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from fusedopt.integrations import output_heads, parallelism

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_LINEAR = (nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
# For parameters of other classes: words in their names, or in those of their classes, for what is
# looked up, added or scaled and not multiplied by.
_TABLE_WORD = re.compile(r"emb.*|pos|posemb|position.*|pe|wpe|wte|tokens?|cls|table|codebook")
_ELEMENTWISE_WORD = re.compile(r".*norm|bias(es)?|scale|shift|gamma|beta|log|latents?|queries")
_MATRIX_WORD = re.compile(r"w|weights?|proj.*|kernel|experts?")
_EXPERT_WORD = re.compile(r"experts?|moe")
_HEAD_PATH = re.compile(r"(.*[._])?(heads?|classifier|score|logits|unembed\w*)")


class Role(enum.Enum):
    MATRIX = "a matrix, or a stack of them"
    FILTER = "a convolution's filters"


def _has(pattern: re.Pattern[str], name: str) -> bool:
    """Whether a word of a snake_case or CamelCase name matches."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return any(pattern.fullmatch(word.lower()) for word in words)


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """With those that a parametrization, such as `weight_norm`, has moved into a child."""
    yield from module.named_parameters(recurse=False)
    if parametrize.is_parametrized(module):
        for name, originals in module.get_submodule("parametrizations").named_children():
            yield from ((name, param) for param in originals.parameters(recurse=False))


def _role(path: str, module: nn.Module, name: str, param: Tensor) -> Role | None:
    """What a parameter is to the module that holds it."""
    if not param.is_floating_point() or sum(size > 1 for size in param.shape) < 2:
        return None
    if isinstance(module, _CONVOLUTIONS):
        depthwise = module.groups > 1 and module.groups == module.in_channels
        return None if depthwise else Role.FILTER
    if isinstance(module, _LINEAR):
        return Role.MATRIX
    if isinstance(module, nn.ParameterList | nn.ParameterDict):
        name = f"{path.rpartition('.')[2]}.{name}"
    is_layer = not any(next(child.parameters(), None) is not None for child in module.children())
    # The class of a larger module, such as `ViTForTokenClassification`, says little of this part.
    described = f"{type(module).__name__}.{name}" if is_layer else name
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or 1 in param.shape[:2]:
        return None  # the second is broadcast, as a class token is, or a depthwise filter
    if _has(_TABLE_WORD, described) or _has(_ELEMENTWISE_WORD, described):
        return None
    if param.dim() > 3 or hasattr(module, "kernel_size"):
        return Role.FILTER if is_layer else None
    if param.dim() == 3 and len(param) > max(param.shape[1:]):  # as (width, heads, head size) is
        return Role.MATRIX if _has(_EXPERT_WORD, f"{path}.{described}") else None
    return Role.MATRIX if is_layer or param.dim() == 3 or _has(_MATRIX_WORD, name) else None


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(param.shape) for param in module.parameters() if param.dim() > 1]


def _repeated_blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The blocks of a model's trunk, whose last layers are no output head."""
    for parent in model.modules():
        if isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            blocks = [child for child in parent.children() if len(_shapes(child)) > 1]
            kinds = [_shapes(b) if isinstance(b, nn.Sequential) else type(b) for b in blocks]
            for block, kind in zip(blocks, kinds, strict=True):
                if kinds.count(kind) > 1 or isinstance(parent, nn.ModuleList):
                    yield block


def _last_layers(module: nn.Module, layers: Collection[nn.Module]) -> list[nn.Module]:
    """The last layer of a module, or that of each module in a list or a dict."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [last for child in module.children() for last in _last_layers(child, layers)]
    return [layer for layer in module.modules() if layer in layers][-1:]


def _heads(model: nn.Module, layers: Collection[nn.Module]) -> set[nn.Module]:
    """The layers that give the output: declared as such, recognized, or else simply the last."""
    declared = list(output_heads.declared_heads(model))
    # The other layers of a model that declares its head, even an empty one, are hidden.
    trunks = *_repeated_blocks(model), *(owner for owner, _ in declared)
    in_trunk = {layer for trunk in trunks for layer in trunk.modules()}
    outside = {path: module for path, module in model.named_modules() if module not in in_trunk}
    named = (module for path, module in outside.items() if _HEAD_PATH.fullmatch(path))
    found = {layer for module in named for layer in _last_layers(module, layers)}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    linear = [module for module in outside.values() if isinstance(module, nn.Linear)]
    found.update(module for module in linear if not tables.isdisjoint(module.parameters()))
    # A list of attention heads has such a name too. And a hidden layer may have a table's shape,
    # so that does not rule out the last one.
    if found <= in_trunk:
        shapes = {tuple(table.shape) for table in tables}
        found.update(module for module in linear if not shapes.isdisjoint(_shapes(module)))
        last = [module for module in model.modules() if module in layers][-1:]
        found |= {layer for layer in last if not isinstance(layer, nn.RNNBase)} - in_trunk
    return found | {layer for _, head in declared for layer in head.modules()}


def _check(name: str, param: Tensor) -> None:
    if is_lazy(param):
        raise ValueError(f"parameter {name!r} has no shape yet. Run the model once before Muon.")
    if parallelism.is_hidden_shard(param):
        raise ValueError(
            f"parameter {name!r} has been flattened by FSDP1 or DeepSpeed, and Muon needs "
            "matrices. Use FSDP2 (`fully_shard`)."
        )


def roles(model: nn.Module) -> dict[Tensor, Role | None]:
    """Each parameter's role in a hidden layer, or None if it has another, also through a tie."""
    for named in model.named_parameters():
        _check(*named)
    uses = [
        (module, param, _role(path, module, name, param))
        for path, module in model.named_modules()
        if not isinstance(module, parametrize.ParametrizationList)
        for name, param in _own_parameters(module)
    ]
    known = (*_LINEAR, *_CONVOLUTIONS)
    heads = _heads(model, {module for module, _, role in uses if role or isinstance(module, known)})
    found: dict[Tensor, Role | None] = {}
    for module, param, role in uses:
        found[param] = None if module in heads or not found.get(param, True) else role
    return found
