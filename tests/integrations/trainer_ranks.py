"""`python -m tests.integrations.trainer_ranks FOLDER` runs Trainer on two GPU ranks, both ways.

Imports take longer than the runs, so one process does them and then forks the ranks.
"""

import faulthandler
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

FSDP2 = {"fsdp": True, "fsdp_config": {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 70}}


def compare(folder, runs):
    """DDP comes first, since FSDP's arguments stay in the environment."""

    def fused(name, changes, **options):
        trainer = runs.trainer_for(folder / "fused", use_cpu=False, **changes)
        runs.fusedopt.set_trainer_optimizer(trainer, name)
        runs.train_with_no_clip_of_the_trainers(trainer, **options)
        return trainer

    saving = {"use_cpu": False, "save_strategy": "steps", "save_steps": 2}
    runs.assert_same_run(*runs.both(folder / "ddp", **saving))
    muon = fused("Muon", {})
    runs.accelerate.state.AcceleratorState._reset_state()

    ours, theirs = runs.both(folder / "fsdp2", **saving, **FSDP2)
    assert hasattr(ours.model.hidden.weight, "placements")
    runs.assert_same_run(ours, theirs)
    checkpoint = str(folder / "fsdp2/ours/checkpoint-2")
    runs.assert_same_run(fused("AdamW", FSDP2, resume_from_checkpoint=checkpoint), theirs)
    # The engines add the gradients in other orders, and Muon's bf16 can round those apart.
    runs.assert_same_run(fused("Muon", FSDP2), muon, tolerance=1e-3)


def run_rank(rank, folder, runs):
    faulthandler.dump_traceback_later(240, exit=True)  # if the other rank has failed
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{folder}/store", rank=rank, world_size=2)
    compare(folder, runs)
    dist.destroy_process_group()


def main(folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):  # leaves CUDA unstarted
        from tests.integrations import test_transformers_trainer as runs
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, Path(folder), runs)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main(sys.argv[1])
