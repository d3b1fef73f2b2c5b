"""The code that only a GPU reaches: real compiled kernels, over a fake of Triton's driver."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fusedopt.nn import row_norm
from fusedopt.runtime import driver, launch, native, plan, private_triton
from fusedopt.runtime.recording import Recording, specs_of
from tests.kernels.gpu_compiler import in_compiling_process

pytest.importorskip("triton")
CPU, FUNCTION = torch.device("cpu"), 0xF00D


@contextlib.contextmanager
def fake_gpu():
    """Gives the list of (grid, function, kernel arguments) that Triton's launcher receives."""
    import triton
    from triton.backends.compiler import GPUTarget

    received = []

    def launcher(x, y, z, stream, function, metadata, launch_metadata, enter, leave, *arguments):
        received.append(((x, y, z), function, arguments))

    fake = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: launcher,
        utils=SimpleNamespace(
            load_binary=lambda *arguments: (None, FUNCTION, 32, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 2**18},
        ),
    )
    triton.runtime.driver.set_active(fake)
    with (
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        mock.patch.object(driver, "on_device", contextlib.nullcontext),
    ):
        yield received


def norm_plan(rows=6):
    x, weight = torch.zeros(rows, 768), torch.zeros(768)
    options = row_norm.Options((768,), True, 1e-5, None, None, 0.1, True)
    values = x, x, weight, None, torch.zeros(1, dtype=torch.int64)
    return Recording(row_norm.ADD_NORM.request(options, CPU), specs_of(values)).plan, values


def launch_both_ways():
    forward, values = norm_plan()
    signature = forward.launches[0].signature
    with fake_gpu() as received:
        launch.PythonPlan(forward, CPU).run(values)
        ((grid, function, arguments),) = received
        constants = dict(signature.constants)
        theirs = signature.kernel[grid](
            *arguments[: len(signature.kinds)], **constants, num_warps=signature.warps
        )
        ours, handle = launch._compiled(signature, CPU), launch._handle(signature, CPU)
    same_call = received[1][:2] == (grid, function) and all(
        mine is other for mine, other in zip(arguments, received[1][2], strict=True)
    )
    code = [kernel.asm["ttgir"] for kernel in (ours, theirs)]
    return same_call, code, handle, (32 * signature.warps, ours.metadata.shared)


def test_a_plan_compiles_and_launches_what_tritons_own_launcher_would():
    same_call, (ours, theirs), handle, sizes = in_compiling_process(launch_both_ways)
    assert same_call and ours == theirs
    assert handle == (FUNCTION, *sizes, [0, 1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12])  # no bias


def takes_plain_launch(changed_facts, dropped_arguments):
    signature = norm_plan()[0].launches[0].signature
    with fake_gpu():
        real = launch._compiled(signature, CPU)
    changed = SimpleNamespace(metadata=real.metadata._replace(**changed_facts), asm=real.asm)
    shorter = signature._replace(kinds=signature.kinds[dropped_arguments:])
    return private_triton.takes_plain_launch(changed, shorter)


@pytest.mark.parametrize(
    ("facts", "dropped", "plain"),
    [
        ({}, 0, True),
        ({}, 1, False),
        ({"global_scratch_size": 128}, 0, False),
        ({"num_ctas": 2}, 0, False),
        ({"target": SimpleNamespace(backend="hip")}, 0, False),
    ],
)
def test_only_a_plain_kernel_with_the_expected_parameters_is_replayed(facts, dropped, plain):
    assert in_compiling_process(takes_plain_launch, facts, dropped) == plain


def test_the_cpp_key_tells_apart_all_arguments_that_compile_differently():
    numbers = [0, 1, -1, 2, 3, 4, 8, 16, 24, 32, -100, 2**31 - 16, 2**31, -(2**31), 2**40 + 1]
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8
    specs = [plan.Spec(0, (), (), dtype, aligned) for dtype in dtypes for aligned in (True, False)]
    kinds_by_key = {}
    for value in [*numbers, *specs, None, 1.0, plan.Scalar(0)]:
        key, kind = native.build("replay").argument_kinds((value,)), plan._kind(value, False)
        assert kinds_by_key.setdefault(key, kind) == kind


def test_no_row_count_needs_a_kernel_of_its_own():
    assert len({norm_plan(rows)[0].launches[0].signature for rows in (1, 2, 16, 17, 4096)}) == 1


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_torch_exports_its_current_stream():
    assert launch._stream_getter()
