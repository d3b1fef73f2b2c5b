"""The Python walk and the C++ walk give the same answers."""

import random

import pytest
import torch

import fusedopt
from fusedopt.engine.change_detection import NO_SLOT, UNPLANNED, Walk, Watched
from fusedopt.engine.rows import Live
from fusedopt.engine.tables import ArgumentBuffer
from fusedopt.optim.state import sharding
from fusedopt.runtime import build
from fusedopt.tracing.program import Hyperparameter

NUMBERS = Hyperparameter("lr", None, 0), Hyperparameter("betas", 1, 1)
SHAPES = [(4, 6), (5,), (), (0,), (3, 3), (2, 2)]
LAYOUTS = [
    torch.clone,
    lambda t: t.new_ones(*t.shape, 2)[..., 0],  # with gaps
    lambda t: t.new_ones(()).expand_as(t),
    lambda t: t.new_ones(t.numel() + 3)[3:].view_as(t),
    lambda t: t.t().contiguous().t(),
]
# Each makes a tensor that takes another's place.
REPLACEMENTS = [
    *(lambda t, layout=layout: layout(t.new_ones(t.shape)) for layout in LAYOUTS),
    torch.Tensor.detach,
    lambda t: t.detach().unsqueeze(0),
    lambda t: t.new_ones(t.shape, dtype=torch.float64),
    lambda t: torch.ones(t.shape, dtype=t.dtype),  # on the CPU
]
OPTIONS = [
    *({"lr": value} for value in (0.5, 0.0, 2, None, "0.1", torch.tensor(0.25))),
    *({"betas": value} for value in ((0.0, 0.5), [0.9, 0], None)),
    *({"maximize": value} for value in (True, False, 0, None)),
    {"name": "body"},
]


def make_optimizer(draw, device):
    """Groups and state, as an optimizer has them, in random layouts."""
    params = [torch.ones(shape, device=device, requires_grad=True) for shape in SHAPES]
    for param in params:
        param.grad = draw.choice([*LAYOUTS, lambda t: None])(param.detach())
    state = {p: {"step": torch.ones(()), "mean": torch.ones_like(p)} for p in params[:5]}
    settings = {"lr": 0.1, "betas": (0.9, 0.99), "maximize": False}
    return [{"params": params[:2], **settings}, {"params": params[2:], **settings}], state


def shrink(tensor, nbytes):
    """Free the memory and allocate less, which tends to return the same address."""
    storage = tensor.untyped_storage()
    size = max(0, storage.nbytes() - nbytes)
    storage.resize_(0), storage.resize_(size)


def change_something(draw, groups, state):
    group = draw.choice(groups)
    param = draw.choice(group["params"])
    entries, replace = state.get(param, {}), draw.choice(REPLACEMENTS)
    tensors = [t for t in (param, param.grad, entries.get("mean")) if torch.is_tensor(t)]
    tensor = draw.choice(tensors)
    changes = [
        lambda: group.update(draw.choice(OPTIONS)),
        lambda: setattr(tensor, "data", replace(tensor)),
        lambda: shrink(tensor, draw.choice([8, 1000])),
        lambda: setattr(param, "grad", None),
        lambda: setattr(param, "grad", torch.ones_like(param)),
        lambda: setattr(param, "grad", torch.ones_like(param).to_sparse()),
        lambda: param.requires_grad_(False),
        lambda: entries.update(step=draw.choice([3, torch.ones(())])),
        lambda: entries.update(note="mine"),
        lambda: entries.pop("mean", None),
        lambda: state.pop(param, None),
        lambda: state.update({param: dict(reversed(state.pop(param, {}).items()))}),
        lambda: group["params"].reverse(),
        lambda: group["params"].append(torch.ones(1)),
        lambda: groups.append(dict(group)),
    ]
    draw.choice(changes)()


def answer(walk, buffer, groups, state):
    params = [param for group in groups for param in group["params"]]
    versions = [param._version for param in params]
    try:
        missed = walk.read(groups, state, Live(groups, state))
    except TypeError:
        return "refused"
    finally:
        walk.release()
    if missed is None:
        return "changed"
    bumps = [param._version - before for param, before in zip(params, versions, strict=True)]
    return missed, walk.idle, buffer.used.tolist(), bumps


def test_both_walks_agree_under_random_changes(device):
    if (module := build.load("walk")) is None:
        pytest.skip("needs a C++ compiler")
    outcomes = set()
    for seed in range(600):
        draw, walks = random.Random(seed), []
        groups, state = make_optimizer(draw, device)
        state_keys = draw.choice([("step", "mean")] * 3 + [()])
        for cls in (Walk, module.Walk):
            buffer = ArgumentBuffer(len(groups), len(NUMBERS), range(4))
            places = [*buffer.places.values(), NO_SLOT, UNPLANNED]
            watched = Watched(
                ("maximize",), NUMBERS, state_keys, places, buffer.host, True, sharding.described
            )
            walks.append((cls(watched, groups, state), buffer))
        for _ in range(3):
            change_something(draw, groups, state)
            in_python, in_cpp = (answer(*each, groups, state) for each in walks)
            assert in_python == in_cpp, f"seed {seed}"
            outcomes.add(in_cpp if isinstance(in_cpp, str) else "unchanged")
            if isinstance(in_cpp, str) or any(
                g.is_sparse for g in Live(groups, {}).grads if g is not None
            ):
                break
    assert outcomes == {"unchanged", "changed", "refused"}


@pytest.mark.parametrize("layout", LAYOUTS[1:3], ids=["gaps", "expanded"])
def test_a_gradient_whose_storage_has_shrunk_is_refused(layout, device):
    weight = torch.ones(8, device=device)
    weight.grad, optimizer = layout(weight), fusedopt.SGD([weight], fused=True, lr=0.5)
    other = torch.ones(8, device=device)  # it runs on a kernel, so the C++ walk is used
    other.grad = torch.ones_like(other)
    optimizer.add_param_group({"params": [other]})
    optimizer.step()
    shrink(weight.grad, 8)
    with pytest.raises(RuntimeError, match="has been freed"):
        optimizer.step()
