"""The report, also where it is mistaken for the model."""

import ast
import copy
import doctest
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedopt
from fusedopt.fusion import api, report

pytestmark = pytest.mark.cpu_only
SLIPS = {
    "call": (TypeError, lambda model: model(torch.ones(2, 8))),
    "parameters": (AttributeError, lambda model: model.parameters()),
    "to": (AttributeError, lambda model: model.to("cpu")),
    "train": (AttributeError, lambda model: model.train()),
    "own attribute": (AttributeError, lambda model: model.weight),
    "unfuse": (TypeError, fusedopt.unfuse),
}


@pytest.mark.parametrize(("error", "use"), SLIPS.values(), ids=SLIPS)
def test_using_the_report_as_the_model_says_what_to_do(error, use):
    model = fusedopt.fuse(nn.LayerNorm(8))
    with pytest.raises(error, match=r"Write `fusedopt.fuse\(model\)`, not `model = "):
        use(model)


def test_a_report_can_be_copied_and_pickled():
    made = fusedopt.fuse(nn.Sequential(nn.LayerNorm(8), nn.GELU()))
    assert made.fused and made == copy.deepcopy(made) == pickle.loads(pickle.dumps(made))


@pytest.mark.parametrize("module", [api, report])
def test_the_examples_in_the_docstrings_hold(module):
    failed, attempted = doctest.testmod(module, verbose=False)
    assert attempted and not failed


class OddNorm(nn.Module):
    def forward(self, x):
        return x / x.abs().amax(-1, keepdim=True)


class NormThenLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(F.gelu(self.norm(x)))


def mixed():
    return nn.Sequential(
        NormThenLinear(), NormThenLinear(), OddNorm(), nn.Dropout(0), nn.Identity()
    )


def test_misses_have_their_own_section_and_idle_modules_are_not_counted():
    made = fusedopt.fuse(mixed(), linear_loss=True)
    assert made.fused.keys() - {""} == {"0", "0.norm", "1", "1.norm"}
    assert made.inside["0.norm"] == "0"
    assert {n: [m.what for m in own] for n, own in made.missed.items()} == {
        "2": ["norm"],
        "": ["linear loss"],
    }
    fused, missed, left = re.split(r"\nMissed\n|\nLeft as they were", str(made))
    assert fused.startswith("Fused 3 of 10") and "LayerNorm:" not in fused
    assert f"1 x OddNorm: norm ({made.missed['2'][0].reason})" in missed
    assert "1 x Dropout" in left and "OddNorm" not in left


def test_the_source_is_python_with_short_names():
    made = fusedopt.fuse(mixed())
    text = made.source("0")
    assert ast.parse(text).body[0].name == "forward" and "_fusedopt_" not in text
    assert "self.linear" in text and text == pickle.loads(pickle.dumps(made)).source("1")
    for name, message in (("0.linear", "nothing to fuse"), ("9", "no module")):
        with pytest.raises(KeyError, match=message):
            made.source(name)


CHOICES = {
    "name": lambda model: "0.norm",
    "parent": lambda model: ["0"],
    "pattern": lambda model: "0.*",
    "expression": lambda model: (re.compile(r"0\.n.*"), nn.Conv2d),
    "module": lambda model: model[0],
    "generator": lambda model: (module for module in [model[0].norm]),
}


def fused_norms(model, launched):
    launched.clear()
    model(torch.randn(2, 8))
    return sum(count for name, count in launched.items() if "norm" in name)


@pytest.mark.parametrize("choice", CHOICES.values(), ids=CHOICES)
def test_an_excluded_module_stays_out_of_every_chain(choice, references, launched):
    model = mixed()
    fusedopt.fuse(model)
    made = fusedopt.fuse(model, exclude=choice(model))
    assert made.left["0.norm"] == "it was excluded" and "0.norm" not in made.missed
    assert type(model[0].norm) is type(model[1].norm) and fusedopt.fuse(model) == made
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert fused_norms(each, launched) == 1
    fusedopt.fuse(model, exclude=[])
    assert fused_norms(model, launched) == 2


def test_an_excluded_class_stays_exact_and_unfuse_forgets_it():
    model = mixed()
    before = set(vars(model[0].norm))
    fusedopt.fuse(model, exclude=nn.LayerNorm)
    assert type(model[0].norm) is nn.LayerNorm
    fusedopt.unfuse(model)
    assert set(vars(model[0].norm)) == before


@pytest.mark.parametrize(
    ("exclude", "message"),
    [(["1", "0.nrm"], "Did you mean '0.norm'"), (nn.ReLU(), "not in the model"), ([3], "got 3")],
)
def test_a_bad_exclusion_changes_nothing(exclude, message):
    model = mixed()
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises((TypeError, ValueError), match=message):
        fusedopt.fuse(model, exclude=exclude)
    assert [vars(module) for module in model.modules()] == before


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.weights_drop, self.drop = nn.Linear(8, 8), nn.Dropout(), nn.Dropout()

    def forward(self, x):
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=self.weights_drop.p)
        return self.drop(self.linear(x))


def test_the_summary_has_a_run_once_and_no_dropout_that_is_never_called(references, launched):
    model = nn.Sequential(Attention(), nn.LayerNorm(8))
    made = fusedopt.fuse(model)
    assert "only reads" in made.left["0.weights_drop"] and made.inside["0"] == ""
    model(torch.randn(2, 3, 8))
    lines = str(made).partition("\nLeft")[0].splitlines()[1:]
    assert (
        len(lines) == launched["dropout_add_row_norm"] == 1 and "dropout + layer_norm" in lines[0]
    )
