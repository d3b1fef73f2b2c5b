"""CPU code for the operators whose CUDA kernels take or return other things than the CPU's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simulated_gpu.host_call import CPU, Operator

aten = torch.ops.aten


def _widened(value: Any) -> Any:
    narrow = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if narrow else value


def _like(results: tuple, *models: Tensor | None) -> tuple:
    """Each result in its model's dtype. One with no model stays in fp32, as statistics do."""
    pairs = zip(results, models, strict=True)
    return tuple(
        one if one is None or model is None else one.to(model.dtype) for one, model in pairs
    )


def layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple:
    if any(each is not None and each.dtype != x.dtype for each in (weight, bias)):
        raise RuntimeError(f"expected scalar type {x.dtype} in layer_norm's weight and bias")
    results = aten.native_layer_norm(*map(_widened, (x, shape, weight, bias, eps)))
    return _like(results, x, None, None)


def layer_norm_backward(*args: Any) -> tuple:
    _, x, _, _, _, weight, bias, _ = args
    return _like(aten.native_layer_norm_backward(*map(_widened, args)), x, weight, bias)


def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> tuple:
    running = _widened(mean), _widened(variance)
    results = aten.native_batch_norm(*map(_widened, (x, weight, bias)), *running, *rest)
    for given, updated in zip((mean, variance), running, strict=True):
        if given is not updated:
            given.copy_(updated)
    return _like(results, x, None, None)


def batch_norm_backward(*args: Any) -> tuple:
    _, x, weight, *_ = args
    return _like(aten.native_batch_norm_backward(*map(_widened, args)), x, weight, weight)


def cudnn_batch_norm(*args: Any) -> tuple:
    return *batch_norm(*args), torch.empty(0, dtype=torch.uint8, device=CPU)


def cudnn_batch_norm_backward(x: Tensor, grad: Tensor, weight: Tensor, *rest: Any) -> tuple:
    *statistics, eps, _ = rest
    return batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def rms_norm(x: Tensor, shape: list[int], weight: Any, eps: float | None) -> tuple:
    if not x.is_floating_point():
        raise NotImplementedError(f"rms_norm is not implemented for {x.dtype}")
    wide = _widened(x)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype).contiguous(), scale


def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], scale: Tensor, weight: Any, wanted: list[bool]
) -> tuple:
    normed, grad = x * scale, grad.to(scale.dtype)
    inner = grad if weight is None else grad * weight
    along = (inner * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    grad_x = ((inner - normed * along) * scale).contiguous() if wanted[0] else None
    grad_weight = (grad * normed).sum_to_size(shape) if wanted[1] else None
    return _like((grad_x, grad_weight), x, weight)


def softmax(plain: Callable, x: Tensor, dim: int, to_float: bool) -> Tensor:
    return plain(x.float() if to_float else x, dim, False)


def softmax_backward(plain: Callable, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    return plain(grad, y, dim, grad.dtype).to(dtype)


def product_with_dtype(plain: Callable, *args: Any, out: Any = None, **scales: Any) -> Tensor:
    *factors, dtype = args
    result = plain(*map(_widened, factors), **scales).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def histogram(x: Tensor, *args: Any) -> Tensor:
    return aten.histc(x.double(), *args).to(x.dtype)


def _around(wrapper: Callable, name: str) -> Callable:
    return functools.partial(wrapper, lambda *args, **kwargs: getattr(aten, name)(*args, **kwargs))


REPLACEMENTS = {
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": layer_norm_backward,
    "native_batch_norm": batch_norm,
    "native_batch_norm_backward": batch_norm_backward,
    "cudnn_batch_norm": cudnn_batch_norm,
    "cudnn_batch_norm_backward": cudnn_batch_norm_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "histc": histogram,
    **{name: _around(softmax, name) for name in ("_softmax", "_log_softmax")},
    **{
        name: _around(softmax_backward, name)
        for name in ("_softmax_backward_data", "_log_softmax_backward_data")
    },
    **{
        f"{name}.{overload}": _around(product_with_dtype, name)
        for name in ("mm", "addmm", "bmm", "baddbmm")
        for overload in ("dtype", "dtype_out")
    },
}


def cpu_kernel(operator: Operator) -> Callable:
    return REPLACEMENTS.get(operator.overload.name().removeprefix("aten::"), operator.overload._op)
