"""The seven channel-norm modules, and their computation with fusions for torch's modules too."""

import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn

from fusedopt.nn.channel_norm import api as channel_functional
from fusedopt.nn.channel_norm.reference import Inputs
from fusedopt.runtime.compat.torch_norms import allows_unusual_rank

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_ONE_D, _TWO_D, _ = zip(BATCH_NORMS, INSTANCE_NORMS, strict=True)


def apply_channel_norm(
    module: nn.Module,
    input: Tensor,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`dropout(activation(module(input) + residual))` for a BatchNorm, GroupNorm or InstanceNorm.

    The module may be torch's. Its mode is followed and its buffers are updated, but its hooks and
    any `forward` of a subclass are not run. `dropout_p` applies in eval mode too.
    """
    if isinstance(module, BATCH_NORMS):
        tail = channel_functional.checked_tail(activation, dropout_p, out_dtype)
        return _batch_norm(module, input, residual, tail)
    if isinstance(module, nn.GroupNorm):
        return channel_functional.group_norm(
            *(input, module.num_groups, module.weight, module.bias, module.eps),
            residual=residual,
            activation=activation,
            dropout_p=dropout_p,
            out_dtype=out_dtype,
        )
    if isinstance(module, INSTANCE_NORMS):
        unbatched = _check_instance_input(module, input)
        output = channel_functional.instance_norm(
            input.unsqueeze(0) if unbatched else input,
            *(module.running_mean, module.running_var, module.weight, module.bias),
            use_input_stats=module.training or not module.track_running_stats,
            momentum=module.momentum or 0.0,
            eps=module.eps,
            residual=residual.unsqueeze(0) if unbatched and residual is not None else residual,
            activation=activation,
            dropout_p=dropout_p,
            out_dtype=out_dtype,
        )
        return output.squeeze(0) if unbatched else output
    raise TypeError(f"expected a BatchNorm, GroupNorm or InstanceNorm, but got {type(module)}")


def _batched_rank(module: nn.Module) -> int:
    return 4 if isinstance(module, _TWO_D) else 3 if isinstance(module, _ONE_D) else 5


def _check_rank(module: nn.Module, input: Tensor, *ranks: int) -> None:
    if input.dim() not in ranks and not allows_unusual_rank(module, input):
        expected = " or ".join(f"{rank}D" for rank in sorted(set(ranks)))
        raise ValueError(f"expected {expected} input (got {input.dim()}D input)")


def _batch_norm(
    module: Any, input: Tensor, residual: Tensor | None, tail: channel_functional.Tail
) -> Tensor:
    rank = _batched_rank(module)
    _check_rank(module, input, rank, 2 if rank == 3 else rank)
    mean = variance = counter = None
    if module.track_running_stats or not module.training:
        mean, variance = module.running_mean, module.running_var
    if module.track_running_stats and module.training:
        counter = module.num_batches_tracked
    use_input_stats = module.training or (mean is None and variance is None)
    cumulative = module.momentum is None and counter is not None
    momentum = module.momentum or 0.0
    given = Inputs(input, module.weight, module.bias, residual, mean, variance, counter, momentum)
    return channel_functional.tracking_norm(
        "batch", given, use_input_stats, module.eps, tail, cumulative
    )


def _check_instance_input(module: Any, input: Tensor) -> bool:
    """Raise or warn where torch's module does. Returns whether the input has no batch dimension."""
    rank = _batched_rank(module)
    _check_rank(module, input, rank, rank - 1)
    channel_dim = input.dim() - (rank - 1)
    if input.shape[channel_dim] != module.num_features:
        if module.affine:
            nn.InstanceNorm1d.forward(module, input)  # raises; all three share this method
        message = f"input's size at dim={channel_dim} does not match num_features"
        warnings.warn(f"{message}, which is unused with affine=False", stacklevel=3)
    return channel_dim == 0


class _Fused:
    def forward(self: Any, input: Tensor) -> Tensor:
        # torch.fx keeps torch's modules whole, knowing them by their package. It cannot trace ours.
        if isinstance(input, fx.Proxy) and input.tracer.root is not self:
            path = input.tracer.path_of_module(self)
            return input.tracer.create_proxy("call_module", path, (input,), {})
        return apply_channel_norm(self, input)


class BatchNorm1d(_Fused, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on fused kernels."""


class BatchNorm2d(_Fused, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on fused kernels."""


class BatchNorm3d(_Fused, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on fused kernels."""


class InstanceNorm1d(_Fused, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on fused kernels."""


class InstanceNorm2d(_Fused, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on fused kernels."""


class InstanceNorm3d(_Fused, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on fused kernels."""


class GroupNorm(_Fused, nn.GroupNorm):
    """`torch.nn.GroupNorm` on fused kernels."""
