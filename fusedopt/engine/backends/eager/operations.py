"""Each operation of the traced language as a function of torch tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusedopt.tracing.language import Kind, Value

# The Tensor method for each operation that has one, and so has an in-place form too.
METHODS = {name: name for name in ("add", "sub", "mul", "div", "lerp")} | {
    **{name: name for name in ("sqrt", "exp", "log", "abs", "sign")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"shift_left": "bitwise_left_shift", "shift_right": "bitwise_right_shift"},
    **{"maximum": "clamp_min", "minimum": "clamp_max"},
    **{"normal_sqrt": "sqrt", "normal_rsqrt": "rsqrt"},
}


def dtype_of(value: Value, real: torch.dtype) -> torch.dtype:
    """The dtype of the tensors that hold a value."""
    return {Kind.REAL: real, Kind.INT: torch.int32, Kind.BOOL: torch.bool}[value.kind]


def operation(value: Value, real: torch.dtype) -> Callable[..., Tensor]:
    """Computes `value` from its arguments. `bits`, `from_bits` and roundings may return a view."""
    if value.op in METHODS:
        return getattr(Tensor, METHODS[value.op])
    if value.op.startswith("round_"):
        narrow = getattr(torch, value.op.removeprefix("round_"))
        return lambda x: x.to(narrow).to(real)
    if value.op == "shift_right_logical":
        count = value.args[1].detail
        return lambda x, tensor: (x >> tensor).bitwise_and_(2 ** (32 - count) - 1)
    others: dict[str, Callable[..., Tensor]] = {
        **{name: getattr(torch, name) for name in ("lt", "le", "eq", "ne", "where")},
        "fma": lambda a, b, c: torch.addcmul(c, a, b),
        "bits": lambda x: x.float().view(torch.int32),
        "from_bits": lambda x: x.view(torch.float32).to(real),
        "to_int": Tensor.int,
        "to_real": lambda x: x.to(real),
        "block_max": lambda x: x.amax(-1, keepdim=True),
    }
    return others[value.op]
