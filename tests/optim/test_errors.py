"""Bad input gets a clear error before anything is changed."""

import functools
import inspect

import pytest
import torch

import fusedopt
from fusedopt.optim.core import OptimizerCore
from tests.optim import harness as h


@pytest.mark.parametrize("name", h.EIGHT)
@pytest.mark.parametrize("options", [{"lr": -1.0}, {"weight_decay": -1.0}, {"lr": torch.ones(2)}])
def test_torchs_arguments_raise_torchs_errors(name, options):
    with pytest.raises(ValueError) as wanted:
        h.theirs(name, h.parameters(), **options)
    with pytest.raises(ValueError) as got:
        h.ours(name, h.parameters(), **options)
    assert str(got.value) == str(wanted.value)


BAD_OPTIONS = [
    *({"l1_decay": value} for value in (-1, None, float("nan"), "1")),
    *({"max_weight_norm": 0}, {"ema_decay": 1.5}, {"ema_decay": True}, {"rounding": "up"}),
    *({"state_dtype": torch.float16}, {"master_weights": "yes"}, {"max_grad_norm": -1}),
    {"state_dtype": "float16"},
]


@pytest.mark.parametrize("options", BAD_OPTIONS, ids=str)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"Invalid {min(options)}"):
        fusedopt.Adam(h.parameters(), **options)
    optimizer = fusedopt.Adam(h.parameters())
    with pytest.raises(ValueError, match=min(options)):
        optimizer.add_param_group({"params": h.parameters(), **options})
    assert len(optimizer.param_groups) == 1


def test_options_that_cannot_be_honoured():
    with pytest.raises(TypeError, match="l1_decy"):
        fusedopt.SGD(h.parameters(), l1_decy=0.1)
    with pytest.raises(ValueError, match="always decoupled"):
        fusedopt.AdamW(h.parameters(), decoupled_weight_decay=False)
    with pytest.raises(RuntimeError, match="`ema_decay` does not support `differentiable`"):
        fusedopt.Adam(h.parameters(), differentiable=True, ema_decay=0.9)
    with pytest.raises(TypeError, match="process_group must be"):
        fusedopt.Adam(h.parameters(), process_group="world")
    with pytest.raises(ValueError, match="a checkpoint of Lamb"):
        fusedopt.AdamW(h.parameters()).load_state_dict(fusedopt.Lamb(h.parameters()).state_dict())
    with pytest.raises(ValueError, match="for all groups together"):
        fusedopt.Adam([{"params": h.parameters(), "max_grad_norm": 1.0}])


@pytest.fixture
def newer_torch(monkeypatch):
    """torch.optim.Adam gains the keyword `cautious`."""
    plain = torch.optim.Adam.__init__

    @functools.wraps(plain)
    def with_keyword(self, *arguments, cautious=False, **keywords):
        plain(self, *arguments, **keywords)
        self.defaults["cautious"] = cautious
        for group in self.param_groups:
            group.setdefault("cautious", cautious)

    signature = inspect.signature(plain)
    added = inspect.Parameter("cautious", inspect.Parameter.KEYWORD_ONLY, default=False)
    with_keyword.__signature__ = signature.replace(
        parameters=[*signature.parameters.values(), added]
    )
    monkeypatch.setattr(torch.optim.Adam, "__init__", with_keyword)
    uncached = fusedopt.optim.options.torch_defaults.__wrapped__
    monkeypatch.setattr("fusedopt.optim.options.torch_defaults", uncached)
    unread = classmethod(OptimizerCore._unread_options.__wrapped__)
    monkeypatch.setattr(OptimizerCore, "_unread_options", unread)


def test_an_option_of_a_newer_torch_is_refused_wherever_it_comes_in(newer_torch):
    optimizer = fusedopt.Adam(h.parameters(), cautious=False)
    optimizer.load_state_dict(torch.optim.Adam(h.parameters()).state_dict())
    for attempt in (
        lambda: fusedopt.Adam(h.parameters(), cautious=True),
        lambda: fusedopt.AdamW([{"params": h.parameters(), "cautious": True}]),
        lambda: optimizer.add_param_group({"params": h.parameters(), "cautious": True}),
        lambda: optimizer.load_state_dict(
            torch.optim.Adam(h.parameters(), cautious=True).state_dict()
        ),
    ):
        with pytest.raises(TypeError, match=r"'cautious'.*does not implement"):
            attempt()
    assert [group["cautious"] for group in optimizer.param_groups] == [False]


@pytest.mark.parametrize("name", h.EIGHT)
def test_every_option_of_this_torch_is_read_and_the_users_own_keys_pass(name):
    optimizer = h.ours(name, [{"params": h.parameters(), "name": "body", "lr_scale": 0.5}])
    optimizer._refuse_unread(
        dict.fromkeys(optimizer._torch_options() - {"differentiable"}, object())
    )
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert {"name", "lr_scale", "initial_lr"} <= optimizer.param_groups[0].keys()


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (lambda model: model, "parameter '1.weight'"),
        (lambda model: model.named_parameters(), "parameter '1.weight'"),
        (lambda model: model.parameters(), "parameter 2 of group 0"),
    ],
    ids=["model", "named parameters", "parameters"],
)
def test_errors_name_their_parameter(given, name):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)).to(h.DEVICE)
    optimizer, weight = fusedopt.Adam(given(model)), model[1].weight
    h.train(optimizer, steps=[0])
    saved = optimizer.state_dict()
    saved["state"][2]["exp_avg"] = torch.zeros(9)
    with pytest.raises(ValueError, match=f"^{name}: .* has shape"):
        optimizer.load_state_dict(saved)
    weight.data = weight.data.double()
    with pytest.raises(ValueError, match=f"^{name}: .* is torch.float32"):
        optimizer.step()
    weight.data = weight.data.float()
    weight.grad = weight.grad.to_sparse()
    with pytest.raises(RuntimeError, match=f"^{name}: Adam does not support sparse"):
        optimizer.step()


def set_state(key, make):
    return lambda optimizer, param: optimizer.state[param].update({key: make(param.detach())})


def free(pick):
    return lambda optimizer, param: pick(optimizer, param).untyped_storage().resize_(0)


def move_to_a_freed_view(optimizer, param):
    param.data = param.new_zeros(2, *param.shape)[1]
    param.untyped_storage().resize_(0)


FAULTS = {
    "short state": (set_state("exp_avg", lambda p: p[:-1].clone()), "has shape"),
    "state of another dtype": (set_state("exp_avg_sq", lambda p: p.half()), "is torch.float16"),
    "state on another device": (set_state("exp_avg", lambda p: p.to("meta")), "on meta"),
    "state that is no tensor": (set_state("exp_avg", lambda p: 0.0), "lacks 'exp_avg'"),
    "many step counts": (set_state("step", lambda p: p.clone()), "one number"),
    "lost state": (lambda o, p: o.state[p].pop("exp_avg_sq"), "lacks 'exp_avg_sq'"),
    "cast weight": (lambda o, p: setattr(p, "data", p.double()), "load_state_dict"),
    "stale gradient": (lambda o, p: setattr(p, "data", torch.cat([p, p])), "gradient has shape"),
    "sparse gradient": (lambda o, p: setattr(p, "grad", p.grad.to_sparse()), "SparseAdam"),
    "changed storage": (
        lambda o, p: o.param_groups[1].update(state_dtype=torch.int8),
        "state_dtype",
    ),
    "freed gradient": (free(lambda o, p: p.grad), "has been freed"),
    "freed weight": (free(lambda o, p: p), "has been freed"),
    "weight moved to a freed view": (move_to_a_freed_view, "has been freed"),
    "freed state": (free(lambda o, p: o.state[p]["exp_avg"]), "has been freed"),
    "text for a number": (lambda o, p: o.param_groups[1].update(eps="tiny"), "real number|float"),
}


@pytest.mark.parametrize(("spoil", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_the_last_parameter_spares_the_first(walker, spoil, message):
    first, last = h.parameters([(5,), (4096,)])
    optimizer = fusedopt.Adam([{"params": [first]}, {"params": [last]}])
    h.train(optimizer)
    before = [t.clone() for t in (first, *optimizer.state[first].values())]
    spoil(optimizer, last)
    for _ in range(2):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            optimizer.step()
    h.assert_identical([first, *optimizer.state[first].values()], before)


def test_a_refused_first_step_makes_no_state(walker):
    optimizer = fusedopt.RMSprop(h.parameters([(3,), (3,)]))
    h.give_gradients(0, optimizer)
    h.held(optimizer)[1].grad = h.held(optimizer)[1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="RMSprop does not support sparse gradients"):
        optimizer.step()
    assert not optimizer.state


def test_a_tensor_subclass_gets_torchs_code_and_no_options():
    from torch.testing._internal.two_tensor import TwoTensor

    def stepped(**options):
        weight = TwoTensor(torch.ones(3), torch.ones(3)).requires_grad_()
        weight.grad = weight.detach() * 2
        fusedopt.SGD([weight], lr=0.25, **options).step()
        return weight.a.tolist(), weight.b.tolist()

    assert stepped() == ([0.5] * 3, [0.5] * 3)
    with pytest.raises(RuntimeError, match=r"tensor subclass.*l1_decay"):
        stepped(l1_decay=0.1)


def test_an_unusable_back_end_is_refused():
    with pytest.raises(ValueError, match="unknown"), fusedopt.use_backend("opencl"):
        pass
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="no NVIDIA GPU"), fusedopt.use_backend("cuda"):
            pass
