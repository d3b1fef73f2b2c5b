"""torch's operators when only launches, bytes and memory are wanted.

torch's real CUDA host code runs, so it allocates and launches as it does on a GPU. Its kernels are
not executed. Small and integer results are then computed on the CPU, since indices and Python's
decisions rest on them, and all others are zeroed.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simulated_gpu import operands
from simulated_gpu.cuda_results import cpu_kernel
from simulated_gpu.device import counting, library
from simulated_gpu.host_call import (
    HostCall,
    MixedDevicesError,
    Operator,
    below_dispatch,
    each,
    on_host,
    tensors_in,
)
from simulated_gpu.stand_ins import catch_up

MOST_COMPUTED = 2**14  # elements of a floating-point tensor
# cuBLAS and cuDNN cannot start here. Each call counts as one launch, with no workspace.
LIBRARY_CALLS = {
    *("mm", "addmm", "addmm_", "bmm", "baddbmm", "addmv", "dot", "_addmm_activation"),
    *("convolution", "convolution_backward", "cudnn_batch_norm", "cudnn_batch_norm_backward"),
}
_ON_GPU = torch.DispatchKeySet(torch.DispatchKey.CUDA)


class _Nesting(threading.local):
    depth = 0  # how many operators' host code is running


_nesting = _Nesting()


def host_code(operator: Operator, real: Any, has_cpu_kernel: bool) -> Callable:
    """`real` is torch's own CUDA kernel, from `torch.library.get_kernel`."""

    def launch(*args: Any, **kwargs: Any) -> Any:
        if operator.name not in LIBRARY_CALLS:
            return real.call_boxed(_ON_GPU, *operator.with_numbers_wrapped(args), **kwargs)
        library.simgpu_note(b"torch", b"", 0)
        return _library_results(operator, args, kwargs)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        operands.note_start()
        _nesting.depth += 1
        try:
            answer = launch(*args, **kwargs)
        finally:
            _nesting.depth -= 1
        if counting.value:
            operands.note_end(operator, operands.bytes_moved(operator, args, kwargs, answer))
        if not _nesting.depth:
            _fill_results(operator, has_cpu_kernel, args, kwargs, answer)
        return answer

    return kernel


@below_dispatch
def _library_results(operator: Operator, args: tuple, kwargs: dict) -> Any:
    if operator.written:
        return operator.named(args, kwargs)[operator.written[0]]
    inputs = tensors_in(args)
    images = [tensor for tensor in inputs if tensor.dim() == 4]
    layouts = map(torch._prims_common.suggest_memory_format, images)
    channels_last = torch.channels_last in layouts  # cuDNN then answers in kind

    def to_meta(value: Any) -> Any:
        return torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value

    def allocate(result: Tensor | None) -> Tensor | None:
        if result is None:
            return None
        layout = torch.channels_last if channels_last and result.dim() == 4 else None
        return torch.empty_like(result, device=inputs[0].device, memory_format=layout)

    return each(allocate, operator.overload(*each(to_meta, args), **kwargs))


@below_dispatch
def _fill_results(operator: Operator, can: bool, args: tuple, kwargs: dict, answer: Any) -> None:
    """Stale bytes would soon read as NaN, and our optimizers would skip their steps."""
    named, results = operator.named(args, kwargs), operands.new_results(operator, answer)
    outputs = results + tensors_in([named.get(name) for name in operator.written])
    outputs = [tensor for tensor in outputs if tensor.is_cuda and tensor.numel()]
    if not outputs:
        return
    catch_up(outputs[0].get_device())
    tensors = outputs + tensors_in(list(named.values()))
    if can and not any(t.is_floating_point() and t.numel() > MOST_COMPUTED for t in tensors):
        try:
            values = HostCall(operator, args, kwargs).run(cpu_kernel(operator))
        except MixedDevicesError:
            return  # a list's tensors stay as they are
        for result, value in zip(results, tensors_in(values), strict=False):
            on_host(result).copy_(value)
        return
    for tensor in outputs:
        if torch.ops.aten.is_non_overlapping_and_dense(tensor):
            library.simgpu_clear(tensor.data_ptr(), tensor.nbytes)
        else:
            on_host(tensor).zero_()
