"""The Newton-Schulz iteration on stacks of matrices, in as few matrix products as it can take.

With X a wide matrix of unit Frobenius norm, one step is

    R = X X^T,    P = a I + b R + c R^2,    X <- P X.

The next step's R is P R P, so a run of steps can stay with the small square matrices and touch X
only at its two ends. That is the Gram form (Zhang, Amsel, Chen and Dao, "Gram Newton-Schulz").
Rounding gives R small negative eigenvalues, which each step multiplies by a^2. So a run is short,
the next one starts from X again, and none is made in bf16. The plain step is a run of one.

The small matrices of all stacks with the same short side are one batch, which saves launches.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedopt.tracing.reductions import NewtonSchulz

# Elements that are iterated at once. A GPU needs at most 7.4 bytes of temporaries for each, and
# GPT-2's matrices fit. On a CPU the temporaries should stay in the cache.
GPU_BATCH, CPU_BATCH = 96 * 2**20, 2**20
# The most steps in a run. These are as close to float64 as torch's plain steps in bf16 on all the
# spectra in the tests. With one large row, 3 in fp16 or 5 in fp32 are more than twice as far.
_LONGEST_RUN = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
# In fp16, X is kept this much larger, or a large matrix of norm 1 would have subnormal entries.
# Its square leaves room below fp16's limit, in case cuBLAS rounds partial sums before it scales.
_FP16_SCALE = 64.0
# Measured on a Zen 5 core: the side from which bf16 products beat fp32 ones, and the rows of a
# block for which the half of a symmetric product takes 0.6 of the time of the whole.
_CPU_BF16_SIDE, _CPU_BLOCK = 32, 128


class Matrices(NamedTuple):
    """A contiguous bf16 stack, and each matrix's sum of squares if that is known."""

    values: Tensor
    settings: NewtonSchulz
    square_sums: Tensor | None = None  # of shape (count, 1, 1)

    def split(self, count: int) -> list["Matrices"]:
        parts = self.values.split(count)
        sums = [None] * len(parts) if self.square_sums is None else self.square_sums.split(count)
        return [Matrices(part, self.settings, each) for part, each in zip(parts, sums, strict=True)]


def result_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit type in which `orthogonalize` leaves its results."""
    return torch.bfloat16 if device.type == "cpu" else torch.float16


@functools.cache
def _cpu_multiplies_bf16() -> bool:
    """Without these instructions, a product in bf16 is many times slower than one in fp32."""
    has = torch.cpu.get_capabilities()
    native = any(has.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return native and torch.backends.mkldnn.is_available()


def _working_dtype(device: torch.device, short_side: int) -> torch.dtype:
    """The type of the products. fp16 is as fast as bf16 on a GPU, and has three more bits."""
    if device.type != "cpu":
        return torch.float16
    narrow = short_side >= _CPU_BF16_SIDE and _cpu_multiplies_bf16()
    return torch.bfloat16 if narrow else torch.float32


def _multiplications(runs: Sequence[int], short: int, long: int) -> int:
    return sum(short * short * (2 * long + (4 * steps - 3) * short) for steps in runs)


def _longest_run(dtype: torch.dtype) -> int:
    # Under `set_float32_matmul_precision`, a CPU may round the operands of an fp32 product.
    options = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if dtype is torch.float32 and options.fp32_precision in ("bf16", "tf32"):
        return 1
    return _LONGEST_RUN[dtype]


@functools.cache
def _runs(steps: int, short: int, long: int, longest: int) -> tuple[int, ...]:
    """How many steps each run has. The Gram form is cheaper from a shape of 1.5 to 1."""
    plain = (1,) * steps
    gram = tuple(sorted(min(longest, steps - done) for done in range(0, steps, longest)))
    return min(plain, gram, key=lambda runs: _multiplications(runs, short, long))


def cost(rows: int, columns: int, steps: int) -> int:
    """The multiplications for one matrix on a GPU, by which ranks divide their work."""
    short, long = sorted((rows, columns))
    return _multiplications(_runs(steps, short, long, _LONGEST_RUN[torch.float16]), short, long)


def _symmetric_product(
    left: Tensor, right: Tensor, out: Tensor, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """`out = alpha * left @ right + beta * left`, where that is known to be symmetric."""
    side, added = out.shape[-1], left if beta else out
    if side < 2 * _CPU_BLOCK or not out.is_cpu:
        return torch.baddbmm(added, left, right, beta=beta, alpha=alpha, out=out)
    # One matrix at a time, since a batched product would copy transposed operands and slices.
    for a, b, c, result in zip(left, right, added, out, strict=True):
        if side < 4 * _CPU_BLOCK:  # too few blocks to pay for their calls
            torch.addmm(c, a, b, beta=beta, alpha=alpha, out=result)
            continue
        for start in range(0, side, _CPU_BLOCK):
            block, rest = slice(start, start + _CPU_BLOCK), slice(start + _CPU_BLOCK, None)
            lower = torch.addmm(c[start:, block], a[start:], b[:, block], beta=beta, alpha=alpha)
            result[start:, block] = lower
            result[block, rest] = lower[_CPU_BLOCK:].T
    return out


def _factor(gram: Tensor, steps: int, coefficients: Sequence[float]) -> Tensor:
    """The matrices by which a run multiplies X, from X's Gram matrices, which it overwrites."""
    a, b, c = coefficients
    factor = None
    for step in range(steps):
        polynomial = _symmetric_product(gram, gram, torch.empty_like(gram), alpha=c, beta=b)
        if a:
            polynomial.diagonal(0, 1, 2).add_(a)
        if step + 1 < steps:
            half = _symmetric_product(gram, polynomial, torch.empty_like(gram))
            _symmetric_product(polynomial, half, gram)
            del half
        if factor is not None:
            polynomial = _symmetric_product(polynomial, factor, torch.empty_like(gram))
        factor = polynomial
    assert factor is not None
    return factor


def _multiply(factor: Tensor, x: Tensor, out: Tensor, alpha: float, beta: float) -> None:
    """`out = alpha * factor @ x + beta * x`."""
    operands = factor, x
    if not out.is_contiguous():  # a CPU would write a transposed result through a copy
        x, out, operands = x.mT, out.mT, (x.mT, factor.mT)
    torch.baddbmm(x if beta else out, *operands, beta=beta, alpha=alpha, out=out)


def _normalize(batch: Sequence[Matrices], targets: Sequence[Tensor], scale: float) -> None:
    """Give each matrix the norm `scale`. A target may be its stack's own memory."""
    stacks, dtype = [each.values for each in batch], torch.float32
    if stacks[0].is_cpu:  # its operators would make wide copies of operands that differ in type
        stacks = [target.copy_(stack) for stack, target in zip(stacks, targets, strict=True)]
        dtype = stacks[0].dtype
    counts = list(map(len, stacks))
    norms = stacks[0].new_empty((sum(counts), 1, 1), dtype=dtype)
    parts = norms.split_with_sizes(counts)
    for stack, (_, _, square_sums), part in zip(stacks, batch, parts, strict=True):
        if square_sums is None:
            torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True, dtype=dtype, out=part)
        else:
            torch.sqrt(square_sums, out=part)
    norms.clamp_min_(batch[0].settings.eps).mul_(1 / scale)
    for stack, part, target in zip(stacks, parts, targets, strict=True):
        torch.div(stack, part, out=target)


def _wide(stacks: Sequence[Tensor]) -> list[Tensor]:
    return [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]


def _iterate(batch: Sequence[Matrices], runs: Sequence[int], dtype: torch.dtype) -> None:
    """Orthogonalize stacks that have the same short side and the same settings."""
    stacks = [each.values for each in batch]
    results = [stack.view(result_dtype(stack.device)) for stack in stacks]
    in_place = results[0].dtype is dtype
    # X goes back and forth between two places, and starts so that it ends in `last`.
    last = results if in_place else [torch.empty_like(stack, dtype=dtype) for stack in stacks]
    spare = [torch.empty_like(each) for each in last]
    source, target = (spare, last) if len(runs) % 2 else (last, spare)
    scale = _FP16_SCALE if dtype is torch.float16 else 1.0
    _normalize(batch, source, scale)
    source, target, counts = _wide(source), _wide(target), list(map(len, stacks))
    side, (a, b, c) = source[0].shape[1], batch[0].settings.coefficients
    gram = source[0].new_empty(sum(counts), side, side)
    grams = gram.split_with_sizes(counts)
    for number, steps in enumerate(runs, 1):
        for x, part in zip(source, grams, strict=True):
            _symmetric_product(x, x.mT, part, alpha=scale**-2)
        # Adding a X apart, as torch does, spares bf16 a rounding, but costs a GPU a copy of X.
        apart = a if dtype is torch.bfloat16 else 0.0
        factors = _factor(gram, steps, (a - apart, b, c)).split_with_sizes(counts)
        alpha = 1 / scale if number == len(runs) else 1.0
        for factor, x, new in zip(factors, source, target, strict=True):
            _multiply(factor, x, new, alpha, beta=alpha * apart)
        del factors, factor
        source, target = target, source
    for result, x in zip(results, last, strict=True):
        if not runs:
            x.mul_(1 / scale)
        if not in_place:
            result.copy_(x)


def _elements(stacks: Sequence[Matrices]) -> int:
    return sum(each.values.numel() for each in stacks)


def _batches(stacks: list[Matrices], limit: int) -> Iterator[list[Matrices]]:
    """Parts of the stacks, in lists of at most `limit` elements or else of one matrix."""
    if _elements(stacks) <= limit:
        yield stacks
        return
    parts = (each.split(max(1, limit // each.values[0].numel())) for each in stacks)
    batch: list[Matrices] = []
    for part in itertools.chain.from_iterable(parts):
        if batch and _elements([*batch, part]) > limit:
            yield batch
            batch = []
        batch.append(part)
    yield batch


@contextlib.contextmanager
def _fp32_accumulation() -> Iterator[None]:
    """A user may allow sums in fp16 for the model. torch's Muon, in bf16, is not affected."""
    options = torch.backends.cuda.matmul
    if allowed := options.allow_fp16_accumulation:
        options.allow_fp16_accumulation = False
    try:
        yield
    finally:
        if allowed:
            options.allow_fp16_accumulation = True


def orthogonalize(stacks: Sequence[Matrices]) -> None:
    """Orthogonalize each matrix of these stacks, which are on one device.

    The results take the place of the matrices, as `result_dtype`. No matrix affects another.
    Every product is given its output, so autocast changes none.
    """
    alike = collections.defaultdict(list)
    for each in stacks:
        if each.values.numel():
            short, long = sorted(each.values.shape[1:])
            dtype = _working_dtype(each.values.device, short)
            runs = _runs(each.settings.steps, short, long, _longest_run(dtype))
            alike[short, each.settings, runs, dtype].append(each)
    with _fp32_accumulation():
        for (_, _, runs, dtype), members in alike.items():
            for batch in _batches(members, CPU_BATCH if members[0].values.is_cpu else GPU_BATCH):
                _iterate(batch, runs, dtype)
