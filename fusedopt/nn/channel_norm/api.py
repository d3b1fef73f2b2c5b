"""`batch_norm`, `instance_norm` and `group_norm`: `dropout(activation(norm(x) + residual))`.

`dropout_p` is the probability in force. It does not follow `training`, since a frozen norm may be
followed by a live dropout: pass 0 to evaluate.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.channel_norm import reference as channel_reference
from fusedopt.nn.channel_norm.operator import CHANNEL_NORM, tracked_instance_norm
from fusedopt.nn.channel_norm.reference import Inputs, Options, is_channels_last
from fusedopt.nn.core import references
from fusedopt.nn.core.operator import may_use_kernels
from fusedopt.runtime.backend import forced_backend

Tail = tuple[str | None, float, torch.dtype | None]
NO_TAIL: Tail = None, 0.0, None


def checked_tail(activation: str | None, dropout_p: float, out_dtype: torch.dtype | None) -> Tail:
    """The options for what follows the norm. They are checked before any buffer changes."""
    if activation is None and dropout_p == 0 and out_dtype is None:
        return NO_TAIL
    references.check_activation(activation)
    if out_dtype is not None and not getattr(out_dtype, "is_floating_point", False):
        raise TypeError(f"out_dtype must be a floating-point torch.dtype, but got {out_dtype!r}")
    return activation, references.active_p(dropout_p, True), out_dtype


def _only_torch_is_needed(
    norm: str, input: Tensor, use_input_stats: bool, residual: Tensor | None, tail: Tail
) -> bool:
    """Whether a call comes down to torch's own function, which can then be called at once."""
    if residual is not None or tail != NO_TAIL or may_use_kernels(input):
        return False
    if use_input_stats and channel_reference.may_lose_digits(norm, input):
        return False
    return not is_channels_last(input) or (norm == "batch" and input.dim() > 3)


def tracking_norm(
    norm: str,
    given: Inputs,
    use_input_stats: bool,
    eps: float,
    tail: Tail,
    cumulative: bool = False,
) -> Tensor:
    """A batch or instance norm, which may have buffers."""
    x, weight, bias, residual, mean, variance, counter, momentum = given
    if not cumulative and _only_torch_is_needed(norm, x, use_input_stats, residual, tail):
        function = F.batch_norm if norm == "batch" else F.instance_norm
        arguments = norm, function, x, mean, variance, weight, bias, use_input_stats, momentum, eps
        return channel_reference.counted(counter, channel_reference.soundly, *arguments)
    last = is_channels_last(x)
    options = Options(norm, 0, last, bool(use_input_stats), cumulative, float(eps), *tail, False)
    if norm == "instance" and mean is not None:
        return tracked_instance_norm(options, given._replace(momentum=float(momentum)))
    return CHANNEL_NORM(options, *given[:-1], float(momentum))[0]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`dropout(activation(batch_norm(input) + residual))`, in the layout of `input`."""
    tail = checked_tail(activation, dropout_p, out_dtype)
    given = Inputs(input, weight, bias, residual, running_mean, running_var, None, momentum)
    return tracking_norm("batch", given, training, eps, tail)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`dropout(activation(instance_norm(input) + residual))`, in the layout of `input`."""
    tail = checked_tail(activation, dropout_p, out_dtype)
    given = Inputs(input, weight, bias, residual, running_mean, running_var, None, momentum)
    return tracking_norm("instance", given, use_input_stats, eps, tail)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`dropout(activation(group_norm(input) + residual))`, in the layout of `input`."""
    tail = checked_tail(activation, dropout_p, out_dtype)
    if _only_torch_is_needed("group", input, True, residual, tail):
        return F.group_norm(input, num_groups, weight, bias, eps)
    autocast = references.autocasting(input)
    options = Options(
        "group", num_groups, is_channels_last(input), True, False, float(eps), *tail, autocast
    )
    inputs = input, weight, bias, residual, None, None, None, 0.0
    if input.dim() == 2 and forced_backend() is None:
        # With one element to a lane, the kernels' partial results would outweigh the data.
        return channel_reference.channel_norm(options, Inputs(*inputs))
    return CHANNEL_NORM(options, *inputs)[0]
