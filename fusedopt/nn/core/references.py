"""Pieces that the operators' PyTorch references share."""

import torch
import torch.nn.functional as F


def active_p(p: float, training: bool) -> float:
    """The probability in force. Like torch, it checks `p` in eval mode too."""
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    return float(p) if training else 0.0


def dropout(x: torch.Tensor, p: float) -> torch.Tensor:
    return F.dropout(x, p) if p else x


def check_out_dtype(dtype: object) -> None:
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise TypeError(f"out_dtype must be a floating-point torch.dtype, but got {dtype!r}")


def unpacked(bits: torch.Tensor) -> torch.Tensor:
    """Each byte as eight booleans, the lowest bit first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits[:, None] >> shifts & 1).flatten().bool()


def cast(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return x if dtype is None else x.to(dtype)


def autocasting(x: torch.Tensor) -> bool:
    """Whether autocast is on for a GPU tensor. A CPU's autocast leaves the norms alone."""
    return x.is_cuda and torch.is_autocast_enabled("cuda")


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """The type of a matrix product under autocast on this tensor's device; None if that is off."""
    kind = x.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None
