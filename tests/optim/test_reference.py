"""What `help()` and `explain()` show."""

import inspect

import pytest
import torch

import fusedopt
from fusedopt.optim import options
from tests.optim import harness as h


@pytest.mark.parametrize("name", [*h.EIGHT, "Muon", "Lion", "Lamb", "Optimizer"])
def test_every_option_is_in_the_signature_and_the_docstring(name):
    cls = getattr(fusedopt, name)
    parameters = inspect.signature(cls).parameters
    wanted = options.DEFAULTS | dict.fromkeys(options.FOR_ALL_GROUPS)
    wanted["decoupled_weight_decay"] = name == "AdamW"
    wanted["max_grad_norm"] = 1.0 if name == "Lamb" else None
    if name in ("Lion", "Lamb", "Optimizer"):
        del wanted["eps_inside_sqrt"]  # which is left to the rule
    if name in ("Muon", "Lion", "Lamb"):
        del wanted["decoupled_weight_decay"]  # which these rules settle
    assert {key: parameters[key].default for key in wanted} == wanted
    assert all(f"{key}: " in cls.__doc__ for key in parameters)


@pytest.mark.parametrize("name", h.EIGHT)
@pytest.mark.parametrize(("given", "wanted"), [({}, torch.int8), ({"state_dtype": None}, None)])
def test_only_an_omitted_storage_option_follows_the_checkpoint(name, given, wanted):
    optimizer = h.ours(name, h.parameters(), **given)
    optimizer.load_state_dict(h.ours(name, h.parameters(), state_dtype="int8").state_dict())
    assert optimizer.param_groups[0].get("state_dtype") is wanted


def test_explain_prints_a_table():
    small, large = torch.ones(10_000), torch.ones(1000, 1000, dtype=torch.bfloat16)
    groups = [{"params": [large], "master_weights": True, "state_dtype": "int8"}, {"params": small}]
    optimizer = fusedopt.AdamW(groups, max_grad_norm=1.0, ema_decay=0.99)
    small.grad = torch.full_like(small, torch.nan)
    large.requires_grad_()
    with fusedopt.use_backend("torch"), pytest.warns(UserWarning, match="skipped a step"):
        optimizer.step()
        report = optimizer.explain()
    assert str(report).splitlines() == [
        "device  weights        moments  tensors   elements  state MB  MB a step  back end",
        "cpu     bf16 + master  8-bit          1  1,000,000      8.12      24.25  torch [1]",
        "cpu     fp32           fp32           1     10,000      0.12       0.40  torch [1]",
        "[1] forced",
        "Clipping: max_grad_norm=1",
        "Averaging: ema_decay=0.99, of the weights",
        "Skipped steps: 1",
    ]
