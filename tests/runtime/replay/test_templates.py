"""After a few sizes, a new batch or length runs from a template, and gives a recording's bits."""

import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusedopt import elementwise
from fusedopt.nn import functional as fused
from fusedopt.nn.core.operator import Operator
from fusedopt.runtime.replay import execute
from tests.nn.oracle import assert_same_bits, outputs_and_grads, randn

pytestmark = pytest.mark.gpu
FIRST, NEW = [(2, 3), (5, 11), (7, 24), (3, 9)], [(4, 7), (6, 5), (9, 13)]


def rotated(q, weight):
    angles = q.detach()[0, :, 0]
    return fused.rotary_embedding(q, None, angles, angles, heads_dim=2, norm="rms", q_weight=weight)


def loss(logits):
    labels = torch.arange(logits.shape[0], device=logits.device) % 24
    return fused.cross_entropy(logits, labels, softcap=3.0, z_loss=0.1)


# Each with its inputs' shapes for a batch size and a length.
FAMILIES = {
    "pointwise": (
        elementwise(lambda x, gate: F.dropout(x.relu(), 0.25) * gate),
        lambda batch, length: [(batch, length, 24), (batch, 1, 24)],
    ),
    "row norm": (
        lambda x, residual, weight: fused.dropout_add_layer_norm(x, residual, weight, p=0.25),
        lambda batch, length: [(batch, length, 24), (batch, length, 24), (24,)],
    ),
    "channel norm": (
        lambda x, weight: fused.batch_norm(x, None, None, weight, training=True, activation="relu"),
        lambda batch, length: [(batch + length, 8, 4), (8,)],
    ),
    "loss": (loss, lambda batch, length: [(batch * length, 24)]),
    "rotary": (rotated, lambda batch, length: [(batch, length, 2, 16), (16,)]),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_size_records_nothing_and_gives_the_same_bits(family):
    function, shapes = FAMILIES[family]
    inputs = {sizes: [randn(*s, device="cuda") for s in shapes(*sizes)] for sizes in FIRST + NEW}
    operators = [each for each in gc.get_objects() if issubclass(type(each), Operator)]

    def run(sizes, afresh=False):
        for operator in operators if afresh else ():
            operator.calls.clear()
        return outputs_and_grads(function, inputs[sizes])

    recorded = [run(sizes, afresh=True) for sizes in NEW]
    for sizes in FIRST:
        run(sizes, afresh=sizes == FIRST[0])
    with mock.patch.object(execute, "executable", lambda *_: pytest.fail("it recorded a plan")):
        assert_same_bits([run(sizes) for sizes in NEW], recorded)
