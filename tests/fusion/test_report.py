"""The report, also where it is mistaken for the model."""

import copy
import doctest
import pickle

import pytest
import torch
from torch import nn

import fusedopt
from fusedopt.fusion import api, report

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
