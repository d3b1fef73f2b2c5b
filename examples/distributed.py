"""FSDP2 with clipping, 8-bit state and a checkpoint that any number of ranks can resume.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Run it again, with as many processes as you like, and it goes on from the checkpoint.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import fusedopt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="take 20 steps, not 200")
    parser.add_argument("--checkpoint", default="checkpoint", help="the folder to save in")
    arguments = parser.parse_args()
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.Linear(128, 10)).to(device)
    fusedopt.fuse(model)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = fusedopt.AdamW(model, max_grad_norm=1.0, state_dtype=torch.int8)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    start = 0
    if os.path.isdir(arguments.checkpoint):
        dcp.load(saved := state(0), checkpoint_id=arguments.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        start = saved["step"]
    end = start + (20 if arguments.short else 200)
    for step in range(start, end):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        x = torch.randn(256, 128, device=device)
        loss = fusedopt.nn.functional.cross_entropy(model(x), x[:, :10].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}, norm {optimizer.grad_norm:.3f}")
    dcp.save(state(end), checkpoint_id=arguments.checkpoint)
    dist.barrier()  # gloo may abort if the process ends while it still frees the last tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
