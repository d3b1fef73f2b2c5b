"""Every use of torch's private API, in one place for the day that it changes."""

import torch


def current_stream(device: torch.device) -> int:
    """The raw handle of torch's current stream on a device; 0 off the GPU."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
