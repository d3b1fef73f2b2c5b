"""Scenarios for sums over parameters that ranks share. They register with those of ranks.py."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fusedopt.optim.lamb import Lamb
from tests.distributed.ranks import fit, gathered, mesh, network, scenario
from tests.optim import harness as h

SHAPES = [(7, 300), (1, 6), (5, 2), (3, 1)]  # uneven shards, and empty ones


def train_beside_one_process(device_mesh, placements, make):
    """Returns the sharded optimizer, and how many all-reduces its last step took."""
    whole = h.parameters(SHAPES)
    pairs = zip(h.copies(whole), placements, strict=True)
    shards = [torch.nn.Parameter(distribute_tensor(p.data, device_mesh, at)) for p, at in pairs]
    single, sharded = make(whole), make(shards)
    for seed in range(3):
        h.give_gradients(seed, single)
        for shard, param in zip(shards, whole, strict=True):
            shard.grad = distribute_tensor(param.grad.clone(), device_mesh, shard.placements)
        if seed == 1:
            shards[0].grad = whole[0].grad = None
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            single.step(), sharded.step()
    h.assert_near(gathered(sharded), h.snapshot(single))
    return sharded, all_reduce.call_count


def lamb(params, **options):
    return Lamb(params, lr=0.1, max_grad_norm=None, **options)


@scenario
def all_norms_of_a_step_take_one_all_reduce(folder):
    placements = [Shard(0)], [Shard(0)], [Replicate()], [Shard(1)]
    assert train_beside_one_process(mesh(), placements, lamb)[1] == 1


@scenario(backends=["cpp"])
def lamb_resumes_under_fsdp2(folder):
    def new():
        model = fully_shard(network(), mesh=mesh())
        return model, Lamb(model.parameters(), lr=0.05)

    first, single = new(), network()
    unbroken = Lamb(single.parameters(), lr=0.05)
    fit(*first, split=True, steps=[0, 1]), fit(single, unbroken)
    for form in ("full_state_dict", "flatten_optimizer_state_dict"):
        options, resumed = dcp.StateDictOptions(**{form: True}), new()
        weights, state = copy.deepcopy(dcp.get_state_dict(*first, options=options))
        dcp.set_model_state_dict(resumed[0], weights, options=options)
        dcp.set_optimizer_state_dict(*resumed, state, options=options)
        fit(*resumed, split=True, steps=[2])
        # The ranks add the same gradients in another order.
        h.assert_near(gathered(resumed[1]), h.snapshot(unbroken), roundings=64)


@scenario(ranks=4)
def sums_over_a_mesh_with_replicas(folder):
    square = init_device_mesh(h.DEVICE.type, (2, 2))
    hybrid, both = [Replicate(), Shard(0)], [Shard(0), Shard(1)]
    placements = hybrid, both, [Shard(1), Replicate()], hybrid
    assert train_beside_one_process(square, placements, lamb)[1] == 1
    optimizer, _ = train_beside_one_process(
        square, placements, lambda params: lamb(params, caution=True, max_weight_norm=1.0)
    )
    own = h.held(optimizer)[0].to_local().detach()
    replicas = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(replicas, own, group=square.get_group(0))
    h.assert_identical(*replicas)


@scenario(backends=["torch"])
def a_norm_of_another_librarys_slice_raises(folder):
    weight = torch.ones(2, 3)
    weight.grad, weight.tensor_model_parallel = weight.clone(), True  # Megatron's mark
    with pytest.raises(RuntimeError, match="Lamb needs whole tensors"):
        lamb([weight]).step()
