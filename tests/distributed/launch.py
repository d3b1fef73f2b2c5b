"""`python -m tests.distributed.launch FOLDER BACKEND...` runs every scenario on its ranks.

Imports take longer than the scenarios, so one process does them and then forks the ranks.
"""

import importlib
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

SLOW_IMPORTS = ("fsdp", "optim", "pipelining", "checkpoint.state_dict", "tensor.parallel")
WORLD_SIZES = (2, 4)


def run_rank(*arguments):
    # These look for a GPU, which no process may before a fork.
    from tests.distributed import matrices, ranks, sums  # noqa: F401

    ranks.run(*arguments)


def main(folder, *backends):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):  # leaves CUDA unstarted
        for name in ("pytest", "fusedopt", "torch._dynamo"):
            importlib.import_module(name)
        for name in SLOW_IMPORTS:
            importlib.import_module(f"torch.distributed.{name}")
    fork = multiprocessing.get_context("fork")
    for size in WORLD_SIZES:
        (place := Path(folder, str(size))).mkdir()
        processes = [
            fork.Process(target=run_rank, args=(rank, size, place, backends))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
