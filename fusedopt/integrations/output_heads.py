"""The output heads that the models of transformers and timm declare."""

from collections.abc import Iterator

from torch import nn

_GETTERS = ("get_output_embeddings", "get_classifier")  # transformers', timm's


def declared_heads(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each model in this one, itself included, with each head that it declares."""
    for module in model.modules():
        for name in _GETTERS:
            try:
                found = getattr(module, name)() if hasattr(type(module), name) else None
            except (AttributeError, NotImplementedError):  # inherited by a part that has no head
                continue
            for head in found if isinstance(found, tuple | list) else [found]:  # DeiT has two
                if isinstance(head, nn.Module):
                    yield module, head
