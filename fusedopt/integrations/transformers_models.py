"""What `fuse` knows about the way in which transformers writes its models."""

import inspect
from types import CodeType, FunctionType
from typing import Any

from torch import nn

# The module and name of GPT-2's linear layer, which stores its weight transposed.
CONV1D = "transformers.pytorch_utils", "Conv1D"
# An attention layer picks its implementation into a local variable of this name, and calls that.
ATTENTION_FUNCTION = "attention_interface"
# In such a layer, this holds if the implementation is torch's `scaled_dot_product_attention`.
USES_SDPA = "self.config._attn_implementation == 'sdpa'"
# The keyword by which a loss function, or an output's constructor, takes the logits.
LOGITS = "logits"

_TRANSPARENT_DECORATORS = "deprecate_kwarg.", "use_kernelized_func."
# A base class whose `forward` checkpoints only if no subclass has overridden it.
_CHECKPOINTING_LAYER = "GradientCheckpointingLayer"


def is_transparent_decorator(wrapper: FunctionType) -> bool:
    """Whether this decorator's function is known to pass arguments and results on untouched."""
    return wrapper.__code__.co_qualname.startswith(_TRANSPARENT_DECORATORS)


def has_attention_setting(module: nn.Module) -> bool:
    """Whether `USES_SDPA` can be evaluated on this module."""
    return hasattr(vars(module).get("config"), "_attn_implementation")


def unwrap_hub_kernel(value: object) -> object:
    """Where the `kernels` package is installed, transformers wraps some functions in modules."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def is_checkpointing_code(code: CodeType) -> bool:
    """Whether the code inspects its class only in the way that `keep_checkpointing` allows for."""
    return code.co_qualname.startswith(_CHECKPOINTING_LAYER)


def keep_checkpointing(parent: type, subclass: type) -> None:
    """Run the parent's `__init_subclass__`, if that is what sets up gradient checkpointing."""
    if parent.__name__ == _CHECKPOINTING_LAYER:
        vars(parent)["__init_subclass__"].__func__(subclass)


def is_output_post_init(method: Any) -> bool:
    """Whether this is `ModelOutput.__post_init__`, which only copies the fields into the dict."""
    return method.__qualname__ == "ModelOutput.__post_init__"


def is_checkpointing(module: Any) -> bool:
    """Whether the wrapper that `is_checkpointing_code` finds may checkpoint this module now."""
    return module.gradient_checkpointing and module.training
