"""The changes that other packages need on the simulated GPU. Each is given the module to change."""

import atexit
import importlib
import time
from types import ModuleType
from typing import Any

PTX_MARK = b"//simgpu\n"  # the PTX follows the machine code, where the library finds it


def adapt_torch(torch: ModuleType) -> None:
    importlib.import_module("simulated_gpu.operators").install()
    # torch aborts if Python exits while autograd's GPU thread is still freeing the last backward
    # pass. With no real GPU to wait for and few cores, that happens, so let the thread finish.
    atexit.register(time.sleep, 0.1)


def adapt_triton(compiler: ModuleType) -> None:
    backend = compiler.CUDABackend
    assemble, plain_hash = backend.make_cubin, backend.hash

    def make_cubin(self: Any, ptx: str, *arguments: Any) -> bytes:
        return assemble(self, ptx, *arguments) + PTX_MARK + ptx.encode() + b"\0"

    backend.make_cubin = make_cubin
    backend.hash = lambda self: plain_hash(self) + "-with-ptx"  # no cached cubin lacks its PTX


def adapt_nvrtc(nvrtc: ModuleType) -> None:
    getters = {
        "cubin": (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
        "ptx": (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
    }
    success = nvrtc.nvrtcResult.NVRTC_SUCCESS

    def fetch(program: Any, what: str) -> bytes:
        get_size, get = getters[what]
        buffer = bytearray(get_size(program)[1])
        get(program, buffer)
        return bytes(buffer)

    def image(program: Any) -> bytes:
        return fetch(program, "cubin") + PTX_MARK + fetch(program, "ptx")

    def get_image(program: Any, buffer: bytearray) -> tuple:
        buffer[:] = image(program)
        return (success,)

    nvrtc.nvrtcGetCUBINSize = lambda program: (success, len(image(program)))
    nvrtc.nvrtcGetCUBIN = get_image


def adapt_process_groups(c10d: ModuleType) -> None:
    """NCCL cannot run here. Gloo takes its place, and stages GPU tensors through the host."""
    create = c10d._new_process_group_helper

    def with_gloo(size: int, rank: int, ranks: list, backend: str, *rest: Any, **options: Any):
        if "nccl" in backend or backend == "undefined":
            backend = "gloo"
        return create(size, rank, ranks, c10d.Backend(backend), *rest, **options)

    c10d._new_process_group_helper = with_gloo


def adapt_collectives(collectives: ModuleType) -> None:
    """`DTensor.full_tensor` calls this operator, which crashes under gloo on GPU tensors."""
    c10d = collectives.c10d

    def all_gather(part: Any, size: int, group: Any) -> Any:
        whole = part.new_empty(size * len(part), *part.shape[1:])
        if isinstance(group, str):
            group = c10d._resolve_process_group(group)
        c10d.all_gather(list(whole.chunk(size)), part.contiguous(), group)
        return whole

    collectives.torch.library.impl("_c10d_functional::all_gather_into_tensor", "CUDA", all_gather)


def adapt_data_parallel(comm: ModuleType) -> None:
    """`nn.DataParallel` calls NCCL directly. Copies take its place."""

    def broadcast(tensors: list, devices: list, buffer_size: int = 0) -> list[list]:
        return [[tensor.to(device) for tensor in tensors] for device in devices]

    comm.nccl.is_available = lambda tensors: False
    comm.broadcast_coalesced = broadcast
