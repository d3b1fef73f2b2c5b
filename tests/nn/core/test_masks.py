import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language

from fusedopt.nn.core.masks import dropout_of, keep_runs  # noqa: E402
from fusedopt.nn.core.numerics import load, store  # noqa: E402

SEED = 0x0123_4567_89AB_CDEF


def philox(seed, counter):
    """Philox4x32-10, after Salmon and others, "Parallel random numbers: as easy as 1, 2, 3"."""
    low = 2**32 - 1
    (a, b, c, d), key = (counter & low, counter >> 32, 0, 0), (seed & low, seed >> 32)
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ key[0], second & low, first >> 32 ^ d ^ key[1], first & low
        key = key[0] + 0x9E3779B9 & low, key[1] + 0xBB67AE85 & low
    return a, b, c, d


def draw(offset, fine):
    if fine:
        return philox(SEED, offset // 4)[offset % 4] >> 1
    return philox(SEED, offset // 8)[offset % 8 // 2] >> 16 * (offset % 2) & 0xFFFF


@triton.jit
def masks(out, starts, seed, threshold, FINE: tl.constexpr, ALIGNED: tl.constexpr):
    first, lane = tl.load(starts + tl.arange(0, 4)), tl.arange(0, 32)[None, :]
    at = tl.arange(0, 4)[:, None] * 32 + lane
    tl.store(out + at, keep_runs(seed, first, threshold, FINE, 32, ALIGNED))


@pytest.mark.parametrize("fine", [False, True])
@pytest.mark.parametrize("starts", [[0, 8, 2**32, 2**40 + 16], [1, 7, 2**35 - 3, 2**31 + 4]])
def test_a_mask_depends_on_the_seed_and_the_offset_alone(device, starts, fine):
    threshold = 2**30 if fine else 2**15
    out = torch.empty(4, 32, dtype=torch.int32, device=device)
    masks[1,](out, torch.tensor(starts, device=device), SEED, threshold, fine, starts[0] == 0)
    wanted = [[draw(start + lane, fine) >= threshold for lane in range(32)] for start in starts]
    assert out.bool().tolist() == wanted


@pytest.mark.parametrize("p", [1e-6, 1e-4, 0.003, 0.01, 0.1, 0.5, 0.99, 0.9999, 1 - 1e-6])
def test_the_threshold_misses_neither_p_nor_its_complement_by_a_thousandth(p):
    threshold, scale, fine = dropout_of(p)
    assert abs(threshold / 2 ** (31 if fine else 16) - p) <= 1e-3 * min(p, 1 - p)
    assert scale == 1 / (1 - p)


@triton.jit
def convert(source, target):
    store(target + tl.arange(0, 4096), load(source + tl.arange(0, 4096), None), None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_round_as_torch_does(device, dtype):
    bits = torch.randint(-(2**31), 2**31, (4096,), device=device).int()
    bits[:2048] = bits[:2048] & ~0x7FFF | 0x8000  # halfway between two bf16 values
    bits[:4] = torch.tensor([0x7FFFFFFF, 0x7F7FFFFF, 0x7F800000, 1])
    wide, narrow = bits.view(torch.float32), torch.empty(4096, dtype=dtype, device=device)
    back = torch.empty_like(wide)
    convert[1,](wide, narrow)
    convert[1,](narrow, back)
    torch.testing.assert_close(back, wide.to(dtype).float(), rtol=0, atol=0, equal_nan=True)
