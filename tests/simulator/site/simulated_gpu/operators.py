"""Chooses what takes the place of each of torch's CUDA kernels, and registers it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from simulated_gpu import counts_only, stand_ins
from simulated_gpu.cuda_results import REPLACEMENTS
from simulated_gpu.device import COUNTS_ONLY
from simulated_gpu.host_call import Operator

# These launch nothing, or only through other operators.
LEFT_ALONE = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to"),
    *("view", "unfold", "as_strided", "_reshape_alias", "view_as_real", "view_as_complex"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "_to_sparse"),
    *("_fused_sdp_choice", "_use_cudnn_ctc_loss"),
}
# One function serves every device, and launches when it is given GPU tensors.
FOR_ANY_DEVICE = {"convolution", "convolution_backward", "copy_"}
SPARSE = "add.Tensor", "add_.Tensor", "mul.Tensor", "mul_.Tensor", "_coalesce", "sparse_mask"

_library = torch.library.Library("aten", "IMPL")


def _has(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def _runs_on_cpu(name: str) -> bool:
    special = name in REPLACEMENTS or name in FOR_ANY_DEVICE or name.startswith("_foreach_")
    return special or _has(name, "CPU")


def _exact(name: str) -> Callable[[Operator], Callable] | None:
    if name.startswith("_foreach_"):
        return stand_ins.foreach
    if _runs_on_cpu(name):
        return stand_ins.stand_in
    return stand_ins.composite if _has(name, "CompositeExplicitAutograd") else None


def _counted(name: str) -> Callable[[Operator], Callable]:
    real = torch.library.get_kernel(f"aten::{name}", "CUDA")

    def make(operator: Operator) -> Callable:
        if operator.shape_needs_values and operator.name != "index":
            return stand_ins.stand_in(operator)  # the host code would read what was not computed
        if name == "pow.Scalar":
            return stand_ins.stand_in(operator)  # it wraps its number in a way that Python refuses
        return counts_only.host_code(operator, real, _runs_on_cpu(name))

    return make


def _register(name: str, key: str, make: Callable[[Operator], Callable]) -> None:
    """A process uses few of the operators, so each kernel is made at its first call."""

    @functools.cache
    def made() -> Callable:
        operator = Operator(name)
        return stand_ins.copy(operator, make(operator)) if name == "copy_" else make(operator)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return made()(*args, **kwargs)

    # torch.compile must not trace it, or what it calls, when eager code runs after a graph break.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    _library.impl(name, kernel, key, allow_override=True)


def install() -> None:
    with warnings.catch_warnings(action="ignore"):  # that kernels are being overridden
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            if namespace != "aten" or name.partition(".")[0] in LEFT_ALONE:
                continue
            launches = name in FOR_ANY_DEVICE or _has(name, "CUDA")
            if launches and (make := _counted(name) if COUNTS_ONLY else _exact(name)):
                _register(name, "CUDA", make)
        for name in SPARSE:
            _register(name, "SparseCUDA", stand_ins.sparse)
    # The attention kernels have no CPU form, so results come from the plain operators.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(COUNTS_ONLY)
    torch.backends.cuda.enable_mem_efficient_sdp(COUNTS_ONLY)
