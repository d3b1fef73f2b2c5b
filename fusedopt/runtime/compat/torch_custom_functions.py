"""How a trace notices an `autograd.Function`, for which torch has no hook."""

from typing import Any

import torch

from fusedopt.runtime.fallback import or_else


@or_else(lambda tensor: None, probe=lambda function: function(torch.empty((), device="meta")))
def custom_function_signs(tensor: torch.Tensor) -> Any:
    """Differs inside a Function's forward, and after one marked an alias of `tensor` as dirty.

    Unlike the gradient mode, which also tells, `enable_grad` does not hide these.
    """
    return torch._C._is_fwd_grad_enabled(), tensor._version
