"""Muon takes torch's steps and checkpoints, and AdamW's in the groups that ask for that."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn

import fusedopt
from fusedopt import Muon
from tests.engine.orthogonalize.test_newton_schulz import error, exact
from tests.optim import harness as h

MATRICES = [(24, 100), (24, 100), (33, 7), (16, 16), (1, 5)]
ADAMW = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.05}
# torch's own step, in bf16, is up to 3% from the float64 one on these matrices.
TORCHS_ERROR = 0.05


def hybrid(params, **options):
    matrices, vectors = ([p for p in params if (p.dim() > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "use_muon": False, **ADAMW}]
    return Muon(groups, **{"lr": 0.02} | options)


def moves(optimizer, steps=range(3)):
    before = h.copies(h.held(optimizer))
    h.train(optimizer, steps=steps)
    return [(new - old).detach().cpu() for new, old in zip(h.held(optimizer), before, strict=True)]


def assert_moves_alike(optimizer, reference, steps=range(3)):
    for got, wanted in zip(moves(optimizer, steps), moves(reference, steps), strict=True):
        assert error(got, wanted) < TORCHS_ERROR


def assert_follows_torch(**options):
    params = h.parameters(MATRICES)
    optimizer, reference = Muon(params, **options), torch.optim.Muon(h.copies(params), **options)
    assert_moves_alike(optimizer, reference)
    h.assert_near(
        *(
            {k: v for k, v in h.snapshot(o).items() if "weight" not in k}
            for o in (optimizer, reference)
        )
    )
    return optimizer, reference


def test_each_back_end_follows_torch(backend):
    optimizer, _ = assert_follows_torch(lr=0.02)
    assert {entry.backend for entry in optimizer.explain()} == {backend}


def test_torchs_other_options():
    assert_follows_torch(
        **{"lr": torch.tensor(0.02), "momentum": 0.5, "nesterov": False, "weight_decay": 0},
        **{"ns_steps": 3, "ns_coefficients": (2, -1.5, 0.5), "eps": 20.0},
        adjust_lr_fn="match_rms_adamw",
    )


def test_edited_options_and_missing_gradients_count_at_once():
    both = assert_follows_torch(lr=0.02)
    for edit in ({"ns_steps": 1}, {"eps": 100.0}, {"lr": 0.1, "momentum": 0.1}):
        for optimizer in both:
            optimizer.param_groups[0].update(edit)
        assert_moves_alike(*both, steps=[5])
    before = h.copies(h.held(both[0]))
    for optimizer in both:
        for param, old in zip(h.held(optimizer), before, strict=True):
            param.data.copy_(old)
        h.held(optimizer)[0].grad = None
        optimizer.step()
    (idle, _, old), *others = zip(*map(h.held, both), before, strict=True)
    assert torch.equal(idle, old)
    assert all(error(got - old, wanted - old) < TORCHS_ERROR for got, wanted, old in others)


def test_checkpoints_move_to_and_from_torch():
    optimizer, reference = assert_follows_torch(lr=0.02)
    ours, theirs = (copy.deepcopy(each.state_dict()) for each in (optimizer, reference))
    assert ours["param_groups"] == theirs["param_groups"]
    optimizer.load_state_dict(theirs), reference.load_state_dict(ours)
    assert_moves_alike(optimizer, reference, steps=[3])
    with pytest.raises(ValueError, match="Muon"):
        optimizer.load_state_dict(torch.optim.Adam(h.held(optimizer)).state_dict())


@pytest.mark.cpu_only
def test_it_keeps_torchs_signature_and_errors():
    wanted, got = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]
        for cls in (torch.optim.Muon, Muon)
    )
    assert issubclass(Muon, torch.optim.Muon) and got[: len(wanted)] == wanted
    for options in (
        *({"lr": -1}, {"momentum": -1}, {"adjust_lr_fn": "other"}, {"ns_steps": 100}),
        *({"ns_coefficients": (1, 2)}, {"adamw_betas": (0.9, 1)}, {"adamw_lr": -1}),
    ):
        with pytest.raises(ValueError, match=rf"(?i){min(options)}|learning rate"):
            Muon(h.parameters(MATRICES), **options)
    with pytest.raises(ValueError, match="empty parameter list"):
        Muon([])


LAYOUTS = {
    "experts": ((3, 6, 20), None, (3, 6, 20), (0, 1, 2)),
    "transposed experts": ((3, 6, 20), None, (3, 6, 20), (2, 0, 1)),
    "transposed": ((20, 6), None, (1, 20, 6), (1, 0)),
    "filter": ((40, 3, 2, 2), None, (1, 40, 12), (0, 1, 2, 3)),
    "channels last": ((40, 3, 2, 2), None, (1, 40, 12), (0, 2, 3, 1)),
    "1-d filter": ((6, 4, 5), True, (1, 6, 20), (0, 1, 2)),
    "layers of experts": ((2, 2, 20, 6), False, (4, 20, 6), (0, 1, 2, 3)),
}


@pytest.mark.parametrize(("shape", "flatten", "matrices", "order"), LAYOUTS.values(), ids=LAYOUTS)
def test_stacks_and_filters_in_any_layout(shape, flatten, matrices, order):
    weight = torch.empty_permuted(shape, order, device=h.DEVICE).zero_()
    optimizer = Muon([{"params": [weight], "flatten": flatten}], lr=1.0)
    (move,) = moves(optimizer, steps=[0])
    scale = max(1, matrices[1] / matrices[2]) ** 0.5
    for got, grad in zip(move.reshape(matrices), weight.grad.cpu().reshape(matrices), strict=True):
        assert error(-got, scale * exact(grad)) < 0.01


def test_adamw_groups_share_the_clip_the_average_and_the_schedule():
    params = h.parameters([(8, 20), (9,), ()])
    optimizer = hybrid(params, eps=1e-3, max_grad_norm=0.5, ema_decay=0.5)
    matrix, *vectors = copies = h.copies(params)
    apart = Muon([matrix], lr=0.02, eps=1e-3, ema_decay=0.5), torch.optim.AdamW(vectors, **ADAMW)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (optimizer, *apart)]
    averages = h.copies(vectors)
    for step in range(3):
        h.give_gradients(step, optimizer, scale=1e-6 if step == 0 else 1)  # at first eps counts
        for copy_, param in zip(copies, params, strict=True):
            copy_.grad = param.grad.clone()
        norm = nn.utils.clip_grad_norm_(copies, 0.5)
        for each in (optimizer, *apart, *schedules):
            each.step()
        averages = [average.lerp(new, 0.5) for average, new in zip(averages, vectors, strict=True)]
    torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(params[1:], vectors)
    torch.testing.assert_close(params[0], matrix, rtol=0, atol=1e-4)  # a bf16 rounding may flip
    assert optimizer.state[params[0]].keys() == {"step", "momentum_buffer", "ema"}
    assert optimizer.state[params[1]].keys() == {"step", "exp_avg", "exp_avg_sq", "ema"}
    with optimizer.ema_weights():
        torch.testing.assert_close(params[1:], averages)


@pytest.mark.cpu_only
def test_a_cycled_momentum_reaches_adamws_groups():
    params = h.parameters([(8, 20), (9,)])
    both = hybrid(params), torch.optim.AdamW(vectors := h.copies(params[1:]), **ADAMW)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=10) for o in both]
    for step in range(4):
        h.give_gradients(step, both[0])
        vectors[0].grad = params[1].grad
        for each in (*both, *schedules):
            each.step()
    torch.testing.assert_close(params[1:], vectors)


@pytest.mark.cpu_only
def test_a_checkpoint_of_another_split_is_refused():
    params = h.parameters(MATRICES[:1])
    muon, adamw = Muon(params), Muon([{"params": params, "use_muon": False}])
    for source, target in ((muon, adamw), (adamw, muon)):
        with pytest.raises(ValueError, match=r"a group of \w+'s where the optimizer has one of"):
            target.load_state_dict(source.state_dict())
    adamw.load_state_dict(torch.optim.AdamW(params, lr=0.5).state_dict())
    assert (adamw.param_groups[0]["lr"], adamw.param_groups[0]["use_muon"]) == (0.5, False)


@pytest.mark.parametrize("mode", [{}, {"master_weights": True, "state_dtype": "int8"}], ids=str)
def test_a_resumed_or_copied_run_equals_an_unbroken_one(mode):
    params = h.parameters([(64, 80), (4096,)], torch.bfloat16)
    unbroken = hybrid(params, **mode)
    h.train(unbroken, steps=range(2))
    torch.save(unbroken.state_dict(), file := io.BytesIO())
    resumed, copied = hybrid(h.copies(params)), copy.deepcopy(unbroken)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    h.train(unbroken, resumed, copied, steps=[2])
    h.assert_identical([h.snapshot(resumed), h.snapshot(copied)], [h.snapshot(unbroken)] * 2)
    exported = unbroken.export_state_dict()["state"]
    assert exported[0].keys() == {"momentum_buffer"} and "step" in exported[1]
    copied.add_param_group({"params": h.parameters([(3,)]), "use_muon": False})
    assert copied.param_groups[2]["eps"] == 1e-8


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (torch.ones(3), r"2D parameters.*size \(3,\)"),
        (torch.ones(3, 3, dtype=torch.complex64), "complex"),
        (torch.eye(3).to_sparse(), "sparse"),
    ],
    ids=["vector", "complex", "sparse"],
)
def test_a_parameter_that_is_no_real_matrix_is_named(bad, message):
    good, other = h.parameters(MATRICES[:2])
    with pytest.raises(ValueError, match=f"parameter 'bad': .*{message}"):
        Muon([("good", good), ("bad", bad)])
    optimizer = Muon([good])
    with pytest.raises(ValueError, match=f"parameter 1 of group 1: .*{message}"):
        optimizer.add_param_group({"params": [other, bad]})
    assert len(optimizer.param_groups) == 1


def test_a_step_names_a_bad_tensor_and_changes_nothing():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    optimizer = Muon(model)
    h.train(optimizer, steps=[0])
    before = h.snapshot(optimizer)
    for index in (0, 1):
        dense, model[index].weight.grad = (
            model[index].weight.grad,
            model[index].weight.grad.to_sparse(),
        )
        with pytest.raises(RuntimeError, match=rf"parameter '{index}.weight': .*sparse"):
            optimizer.step()
        model[index].weight.grad = dense
    model[1].weight.data = model[1].weight.data.flatten()
    with pytest.raises(RuntimeError, match=r"parameter '1.weight': .*size \(16,\)"):
        optimizer.step()
    model[1].weight.data = model[1].weight.data.view(4, 4)
    h.assert_identical(h.snapshot(optimizer), before)


@pytest.mark.cpu_only
def test_tensor_subclasses_get_torchs_own_steps():
    from torch.testing._internal.two_tensor import TwoTensor

    def doubled(tensor):
        return TwoTensor(tensor.detach().clone(), tensor.detach().clone())

    matrix, vector = plain = [torch.randn(4, 6), torch.randn(5)]
    params = list(map(doubled, plain))
    for param, single in zip(params, plain, strict=True):
        single.grad = torch.randn_like(single)
        param.grad = doubled(single.grad)
    hybrid(params).step()
    torch.optim.Muon([matrix], lr=0.02).step(), torch.optim.AdamW([vector], **ADAMW).step()
    torch.testing.assert_close([param.a for param in params], plain)
    with pytest.raises(RuntimeError, match="maximize"):
        hybrid(params, maximize=True).step()


@pytest.mark.cpu_only
def test_explain_shows_the_split():
    blocks = [nn.Linear(100, 100) for _ in range(2)]
    model = nn.ModuleDict(
        {"embed": nn.Embedding(50, 100), "body": nn.Sequential(*blocks), "out": nn.Linear(100, 9)}
    )
    with fusedopt.use_backend("torch"):
        lines = str(Muon(model).explain()).splitlines()
    assert [line.split()[:5] for line in lines[:3]] == [
        ["rule", "device", "weights", "moments", "tensors"],
        ["Muon", "cpu", "fp32", "fp32", "2"],
        ["AdamW", "cpu", "fp32", "fp32", "5"],
    ]
    assert lines[4:6] == [
        "Muon: body.*.weight",
        "AdamW: embed.weight, body.*.bias, out.weight, out.bias",
    ]
