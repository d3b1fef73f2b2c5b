"""The fewest bytes that one of torch's operators can move: each operand once."""

import math
from typing import Any

from torch import Tensor

from simulated_gpu.device import library
from simulated_gpu.host_call import Operator, tensors_in

RESULT = "the result"
# They write their first argument without reading it.
OVERWRITE = {
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("normal_", "uniform_", "bernoulli_", "random_"),
}
# They read as much of their first argument as they return.
GATHER = {"index", "index_select", "gather"}
# The operands that a kernel touches in few places or in none. They count as nothing. A result
# here is zeroed by another operator, which is counted.
BARELY_TOUCHED = {
    **{name: {"self"} for name in GATHER},
    **{name: {"self"} for name in ("index_put_", "_index_put_impl_", "index_add_", "index_copy_")},
    **{name: {"self"} for name in ("scatter_", "scatter_add_")},
    "nll_loss_forward": {"self"},
    "nll_loss_backward": {"self", RESULT},
    "embedding_dense_backward": {RESULT},
    "max_pool2d_with_indices_backward": {"self"},
    "avg_pool2d_backward": {"self"},
}


def _distinct_bytes(tensors: list[Tensor]) -> int:
    """A tensor that is given twice counts once, and so does a broadcast element."""
    sizes = {}
    for tensor in tensors:
        if tensor.is_cuda and tensor.numel() and not tensor.is_sparse:
            dimensions = zip(tensor.shape, tensor.stride(), strict=True)
            size = math.prod(length for length, stride in dimensions if stride) * tensor.itemsize
            sizes[tensor.data_ptr(), size] = size
    return sum(sizes.values())


def new_results(operator: Operator, answer: Any) -> list[Tensor]:
    """The results that are not arguments too."""
    return [] if any(each.alias_info for each in operator.schema.returns) else tensors_in(answer)


def bytes_moved(operator: Operator, args: tuple, kwargs: dict, answer: Any) -> int:
    arguments, ignored = operator.named(args, kwargs), BARELY_TOUCHED.get(operator.name, ())
    read, written = [], [] if RESULT in ignored else new_results(operator, answer)
    for name, value in arguments.items():
        if name in ignored:
            continue
        # torch's fused optimizers write gradients only to unscale them.
        only_read = name == "grads" and arguments.get("grad_scale") is None
        if name in operator.written and not only_read:
            written += tensors_in(value)
        if name not in operator.outs and not (name == "self" and operator.name in OVERWRITE):
            read += tensors_in(value)
    return _distinct_bytes(read) + _distinct_bytes(written) * (2 if operator.name in GATHER else 1)


def note_start() -> None:
    library.simgpu_note(b"start", b"", 0)


def note_end(operator: Operator, moved: int) -> None:
    """torch's launches since the matching start are this operator's, and moved these bytes."""
    library.simgpu_note(b"end", operator.label, moved)


def note_as_one_launch(operator: Operator, moved: int) -> None:
    if moved:
        library.simgpu_note(b"torch", operator.label, moved)
