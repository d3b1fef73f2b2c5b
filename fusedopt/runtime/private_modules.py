"""What `fuse` asks of torch's private hook tables. Dynamo traces these functions too."""

from typing import Any

from torch.nn.modules import module as torch_module


def unobserved() -> bool:
    """Whether no hook is registered for all modules."""
    return not (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def plain(module: Any, cls: type[Any]) -> bool:
    """Whether calling the module would run the `forward` of this class and nothing else."""
    return type(module) is cls and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl
    )
