"""Each form of the iteration is as close to float64 as torch's Muon is in bf16."""

import pytest
import torch

from fusedopt.engine.orthogonalize import newton_schulz, ranks, stacks
from fusedopt.tracing.reductions import NewtonSchulz

SETTINGS = NewtonSchulz(5, (3.4445, -4.7750, 2.0315), 1e-7, False)


def exact(matrix, settings=SETTINGS):
    a, b, c = settings.coefficients
    u, values, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=settings.eps)
    for _ in range(settings.steps):
        values = a * values + b * values**3 + c * values**5
    return (u * values) @ v


def torchs(matrix):
    weight = torch.zeros_like(matrix)
    weight.grad = matrix
    torch.optim.Muon([weight], lr=1, momentum=0, adjust_lr_fn="match_rms_adamw").step()
    return -weight / (0.2 * max(matrix.shape) ** 0.5)


def ours(matrices, device="cpu", settings=SETTINGS):
    given = [matrix.to(device, torch.bfloat16, copy=True) for matrix in matrices]
    newton_schulz.orthogonalize([newton_schulz.Matrices(stack, settings) for stack in given])
    return [stack.view(newton_schulz.result_dtype(stack.device)).cpu().float() for stack in given]


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def momenta(rows, columns):
    """Matrices whose spectra are flat, of low rank, spiked, and falling over up to 8 decades."""
    side = min(rows, columns)
    u, v = (torch.linalg.qr(torch.randn(size, side)).Q for size in (rows, columns))
    index = torch.arange(side)
    spectra = {f"rank {rank}": index < rank for rank in (1, 4, side // 2)}
    spectra |= {f"power {power}": (index + 1.0) ** -power for power in (0.5, 1, 2)}
    spectra |= {f"condition 1e{n}": 10 ** (-n * index / side) for n in (2, 4, 8)}
    spectra["spike"] = (index < 1) + 0.003
    found = {name: (u * spectrum) @ v.T for name, spectrum in spectra.items()}
    found["gaussian"] = torch.randn(rows, columns)
    found["graded rows"] = found["gaussian"] * torch.logspace(0, -4, rows)[:, None]
    found["one large row"] = found["gaussian"] * (1e-4 + (torch.arange(rows) < 1))[:, None]
    return found | {"tiny": found["gaussian"] * 1e-8, "huge": found["gaussian"] * 1e12}


@pytest.mark.parametrize("shape", [(24, 24), (24, 100), (256, 64)], ids=str)
@pytest.mark.parametrize("where", ["fp32", "bf16", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_is_as_close_to_float64_as_torch(where, shape, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_cpu_multiplies_bf16", lambda: where == "bf16")
    monkeypatch.setattr(newton_schulz, "_CPU_BF16_SIDE", 0)
    monkeypatch.setattr(newton_schulz, "_CPU_BLOCK", 12)  # a side of 64 then has ragged blocks
    cases = momenta(*shape)
    (results,) = ours([torch.stack(list(cases.values()))], "cuda" if where == "cuda" else "cpu")
    for (name, matrix), result in zip(cases.items(), results, strict=True):
        wanted = exact(matrix)
        # Where the rounding of the input to bf16 is nearly all of both errors, they tie.
        assert error(result, wanted) <= 1.02 * error(torchs(matrix), wanted), name


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 4, 7])
def test_any_steps_shapes_and_batches(device, steps, monkeypatch):
    monkeypatch.setattr(newton_schulz, "GPU_BATCH", 500)
    monkeypatch.setattr(newton_schulz, "CPU_BATCH", 500)
    settings = NewtonSchulz(steps, (1.875, -1.25, 0.375), 1e-7, True)
    shapes = (5, 6, 31), (2, 40, 6), (3, 6, 6), (1, 1, 9), (2, 0, 3), (1, 30, 30)
    given = [torch.randn(shape).bfloat16() for shape in shapes]
    for place in {"cpu", str(device)}:
        for stack, results in zip(given, ours(given, place, settings), strict=True):
            for matrix, result in zip(stack, results, strict=True):
                assert not matrix.numel() or error(result, exact(matrix, settings)) < 2**-8


def test_no_matrix_affects_another_and_autocast_none(device):
    stack = torch.randn(4, 8, 32)
    for place in {"cpu", device.type}:
        (clean,) = ours([stack], place)
        spoiled = stack.clone()
        spoiled[0, 0, 0], spoiled[1] = torch.nan, 0
        with torch.autocast(place, torch.bfloat16):
            (results,) = ours([spoiled], place)
        assert results[0].isnan().all() and not results[1].any()
        assert torch.equal(results[2:], clean[2:])


@pytest.mark.cpu_only
def test_settings_that_trade_the_models_precision_for_speed_do_no_harm(monkeypatch):
    matrix, plain, allowed = momenta(24, 100)["power 2"], torch.baddbmm, []

    def watched(*operands, **options):
        allowed.append(torch.backends.cuda.matmul.allow_fp16_accumulation)
        return plain(*(x.bfloat16().float() for x in operands), **options)  # as oneDNN then does

    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    monkeypatch.setattr(torch, "baddbmm", watched)
    gpu.allow_fp16_accumulation, cpu.fp32_precision = True, "bf16"
    try:
        ((result,),) = ours([matrix[None]])
        assert gpu.allow_fp16_accumulation
    finally:
        gpu.allow_fp16_accumulation, cpu.fp32_precision = False, "none"
    assert allowed == [False] * 15  # three products in each of five plain steps
    assert error(result, exact(matrix)) < 1.5 * error(torchs(matrix), exact(matrix))


@pytest.mark.cpu_only
@pytest.mark.parametrize("world", [2, 8, 64])
def test_ranks_get_equal_work_to_within_one_matrix(world):
    shapes = (768, 768), (768, 2304), (768, 3072), (3072, 768)
    whole = [ranks.Stack(12, *s, SETTINGS, newton_schulz.cost(*s, 5)) for s in shapes]
    shares = ranks.shares(whole, world)
    loads = [sum(stack.count * stack.cost for stack in share) for share in shares]
    assert sum(stack.count for share in shares for stack in share) == 48
    assert max(loads) <= sum(loads) / world + whole[-1].cost


@pytest.mark.cpu_only
def test_rounds_bound_the_buffer_and_hold_each_matrix_once():
    shapes = [(2048, 2048), (512, 2048), (8192, 2048), (2048, 8192), (7, 9)] * 16
    operands = [stacks.Operand(torch.empty(shape, device="meta"), SETTINGS) for shape in shapes]
    rounds = stacks.plan_rounds(operands, None)
    assert sorted(index for each in rounds for index in each.members) == list(range(len(shapes)))
    assert max(each.size for each in rounds) <= newton_schulz.GPU_BATCH
    starts = (pair for each in rounds for pair in zip(each.members, each.offsets, strict=True))
    assert all(offset % 8 == 0 for index, offset in starts if shapes[index] != (7, 9))
