"""Records norms, and the reductions of which a decomposed norm is made."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.graph import Operation, Reduced
from fusedopt.fusion.deferral.operations import ADD, DIV, LAYER_NORM, MUL, RMS_NORM, UNARY
from fusedopt.fusion.deferral.recorders import table
from fusedopt.fusion.deferral.recorders.elementwise import binary, cast, unary
from fusedopt.fusion.deferral.recording import TRAINED, Recording, parameter
from fusedopt.nn import functional as fused
from fusedopt.nn.channel_norm.norm import ChannelNorm
from fusedopt.nn.row_norm.operator import RowNorm
from fusedopt.runtime.compat import torch_modules
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES

_FIRST = True, False, False  # of a row norm's arguments, only the input has the result's shape
_row_settings = functools.lru_cache(maxsize=1024)(RowNorm)


def _reduction(
    name: str, tape: Recording, input: Any, dim: Any, keepdim: Any, correction: int = 0
) -> Any:
    """Over one dimension that is kept, as a norm's statistics are."""
    dim = dim[0] if type(dim) in (tuple, list) and len(dim) == 1 else dim
    if type(dim) is not int or keepdim is not True or not (x := tape.operand(input)):
        return NotImplemented
    sizes, rank = list(x.shape), len(x.shape)
    if not -rank <= dim < rank:
        return NotImplemented
    settings = Reduced(dim % rank - rank, None if name == "mean" else sizes[dim], correction)
    sizes[dim] = 1
    key = operations.REDUCTIONS[name], (x.node,), settings, (False,), rank
    return tape.record(key, torch.Size(sizes))


def _mean(
    name: str, tape: Recording, input: Any, dim: Any = None, keepdim: Any = False, **numpy: Any
) -> Any:
    dim, keepdim = numpy.pop("axis", dim), numpy.pop("keepdims", keepdim)
    return NotImplemented if numpy else _reduction(name, tape, input, dim, keepdim)


def _variance(
    name: str,
    tape: Recording,
    input: Any,
    dim: Any,
    unbiased: Any = True,
    keepdim: Any = False,
    *,
    correction: Any = None,
) -> Any:
    correction = unbiased if correction is None else correction
    if type(correction) not in (bool, int):
        return NotImplemented
    return _reduction(name, tape, input, dim, keepdim, int(correction))


@table.records("norm")
def _length(
    tape: Recording, input: Any, p: Any = 2, dim: Any = None, keepdim: Any = False, *, ord: Any = 2
) -> Any:
    is_euclidean = all(
        type(each) in table.LITERALS and each in (2, "fro", None) for each in (p, ord)
    )
    return _reduction("norm", tape, input, dim, keepdim) if is_euclidean else NotImplemented


@table.records("normalize")
def _normalize(tape: Recording, input: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Any:
    length = _length(tape, input, p, dim, True)
    if length is NotImplemented or type(eps) is not float:
        return NotImplemented
    return binary(DIV, tape, input, unary(UNARY["clamp_min"], tape, length, eps))


def _row_norm(
    operation: Operation, tape: Recording, input: Any, shape: Any, affine: Any, eps: Any
) -> Any:
    if type(shape) not in (tuple, list, torch.Size) or not (x := tape.operand(input)):
        return NotImplemented
    shape, inputs, given = tuple(shape), [], []
    if not shape or x.shape[-len(shape) :] != shape:
        return NotImplemented
    for each in affine:
        given.append(parameter(each))
        if each is not None:
            if getattr(each, "shape", None) != shape:
                return NotImplemented
            inputs.append(each)
    settings = _row_settings(shape, operation is LAYER_NORM, float(eps)), _FIRST, len(x.shape)
    if False not in given:
        return tape.record((operation, (x.node, *given), *settings), x.shape, inputs)
    # The weight is itself a result, as in `1 + weight`.
    y = normalized = tape.record((operation, (x.node, None, None), *settings), x.shape)
    for combine, each in zip((MUL, ADD), affine, strict=True):
        y = y if each is None else binary(combine, tape, y, each)
    return y if y is NotImplemented else cast(tape, y, dtype=normalized.dtype)


@table.records("layer_norm")
def layer_norm(
    tape: Recording,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
    **options: Any,
) -> Any:
    if not table.is_number(eps) or (options and not table.are_unused(options)):
        return NotImplemented
    return _row_norm(LAYER_NORM, tape, input, normalized_shape, (weight, bias), eps)


@table.records("rms_norm")
def _rms_norm(
    tape: Recording,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    eps: Any = None,
    **options: Any,
) -> Any:
    if eps is None and (x := tape.operand(input)):
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if not (table.is_number(eps) and table.are_unused(options)):
        return NotImplemented
    return _row_norm(RMS_NORM, tape, input, normalized_shape, (weight, None), eps)


def channel_norm(name: str, tape: Recording, input: Any, norm: Any, buffers: Any) -> Any:
    """`norm` is a module or a `ChannelNorm`, and the node's settings say which."""
    if not ((x := tape.operand(input)) and tape.will_write(buffers)):
        return NotImplemented
    operation, is_module = operations.CHANNEL_NORMS[name], type(norm) is not ChannelNorm
    key = operation, (x.node, TRAINED), is_module, (True, False), len(x.shape)
    return tape.record(key, x.shape, (norm,))


def _channel_function(name: str, tape: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in (*args, *kwargs.values()) if type(each) not in table.LITERALS]
    if not (tape.is_fused and all(type(each) in PLAIN_TYPES for each in tensors)):
        return NotImplemented
    norm = getattr(ChannelNorm, name.removesuffix("_norm"))(*args, **kwargs)
    return channel_norm(name, tape, input, norm, (norm.running_mean, norm.running_var))


def _channel_module(tape: Recording, module: Any, input: Any) -> Any:
    if (name := operations.channel_norm_name(module)) is None:
        return NotImplemented
    return channel_norm(name, tape, input, module, vars(module)[torch_modules.BUFFERS].values())


for _name in ("mean", "sum"):
    table.register(_name, functools.partial(_mean, _name))
for _name in ("var", "std"):
    table.register(_name, functools.partial(_variance, _name))
table.FUNCTIONS[torch.linalg.vector_norm] = table.FUNCTIONS[torch.linalg.norm] = _length
table.FUNCTIONS[fused.apply_channel_norm] = _channel_module
for _name in operations.CHANNEL_NORMS:  # `torch.batch_norm` and the like take other arguments
    for _function in {getattr(F, _name), getattr(fused, _name)} & {
        *operations.functions_named(_name)
    }:
        table.FUNCTIONS[_function] = functools.partial(_channel_function, _name)
