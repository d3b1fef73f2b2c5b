"""A fused model under DDP, FSDP2 and tensor parallelism, in a group of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

import fusedopt
from tests.fusion import compare
from tests.fusion.models import FAMILIES

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(scope="module")
def mesh(device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh(device.type, (1,))
        dist.destroy_process_group()


def trained(model, inputs):
    """The weights after two steps."""
    optimizer = fusedopt.SGD(model.parameters(), lr=0.1, max_grad_norm=1.0)
    for _ in range(2):
        output = compare.call(model, inputs)
        (output.square().mean() if torch.is_tensor(output) else output.loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def pair(name, device):
    """An unfused model, a batch, and the weights that plain training gives."""
    model = compare.shaken(FAMILIES[name].build(0.0)).to(device)
    inputs = compare.moved(FAMILIES[name].inputs(), device)
    return model, inputs, trained(copy.deepcopy(model), inputs)


def assert_near(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["timm_resnet", "bert"])
def test_ddp(name, mesh, device, launched):
    model, inputs, wanted = pair(name, device)
    fusedopt.fuse(model, linear_loss=True)
    assert_near(trained(DistributedDataParallel(model), inputs), wanted)
    assert launched.keys() & FAMILIES[name].operators


@pytest.mark.parametrize("units", ["blocks", "norms and projections too"])
@pytest.mark.parametrize("linear_loss", [False, True])
def test_fsdp(units, linear_loss, mesh, device, launched):
    model, inputs, wanted = pair("llama", device)
    fusedopt.fuse(model, linear_loss=linear_loss)
    for block in model.model.layers:
        inner = [block.post_attention_layernorm, block.mlp.gate_proj, block.self_attn]
        for unit in [*inner * (units != "blocks"), block]:
            fully_shard(unit, mesh=mesh)
    if units != "blocks":
        fully_shard(model.lm_head, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert_near(trained(model, inputs), wanted)
    assert launched["rotary"] and bool(launched["dropout_add_row_norm"]) == (units == "blocks")

    fusedopt.unfuse(model)
    launched.clear()
    assert isinstance(model, FSDPModule) and model(**inputs).logits is not None and not launched


def test_fusing_after_fsdp_fuses_what_it_can_and_says_so(mesh, device, launched):
    model, inputs, wanted = pair("llama", device)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    assert "call fuse first" in fusedopt.fuse(model).left["model.layers.0"]
    assert_near(trained(model, inputs), wanted)
    assert launched["row_norm"] and launched["activation"]


@pytest.mark.parametrize("order", ["fuse first", "shard first"])
def test_tensor_and_sequence_parallelism(order, mesh, device, launched):
    model, inputs, wanted = pair("llama", device)
    plan = {
        "post_attention_layernorm": parallel.SequenceParallel(),
        "mlp.gate_proj": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "mlp.up_proj": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "mlp.down_proj": parallel.RowwiseParallel(output_layouts=Shard(1)),
        **{f"self_attn.{letter}_proj": parallel.ColwiseParallel() for letter in "qkv"},
        "self_attn.o_proj": parallel.RowwiseParallel(),
    }
    if order == "fuse first":
        fusedopt.fuse(model)
    for block in model.model.layers:
        parallel.parallelize_module(block, mesh, plan)
    if order == "shard first":
        fusedopt.fuse(model)
    assert isinstance(model.model.layers[0].post_attention_layernorm.weight, DTensor)
    assert_near(trained(model, inputs), wanted)
    assert launched["row_norm"] and launched["rotary"]
