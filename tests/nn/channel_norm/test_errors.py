"""Bad input to a channel norm raises before any buffer changes."""

import pytest
import torch
import torch.nn.functional as F

from fusedopt.nn import functional as fused
from tests.nn import oracle
from tests.nn.channel_norm.cases import Case
from tests.nn.oracle import randn

BF16 = torch.bfloat16


def ones(like, *shape, **options):
    return torch.ones(shape, device=like.device, **options)


# Each is a function of a library, a [2, 4, 3] input and two running statistics.
BAD = {
    "one value a channel": lambda f, x, *s: f.batch_norm(x[:1, :, :1], *s, training=True),
    "one value an instance": lambda f, x, *s: f.instance_norm(x[:, :, :1], *s),
    "one value a group": lambda f, x, *s: f.group_norm(x[:1, :, :1], 4),
    "short weight": lambda f, x, *s: f.batch_norm(x, *s, ones(x, 3), training=True),
    "long bias": lambda f, x, *s: f.instance_norm(x, *s, None, ones(x, 5)),
    "matrix weight": lambda f, x, *s: f.group_norm(x, 2, ones(x, 2, 2)),
    "short variance": lambda f, x, *s: f.batch_norm(x, s[0], s[1][:3], training=True),
    "no variance": lambda f, x, *s: f.batch_norm(x, s[0], None, training=True),
    "eval with no statistics": lambda f, x, *s: f.batch_norm(x, None, None),
    "instance eval with none": lambda f, x, *s: f.instance_norm(x, use_input_stats=False),
    "statistics need gradients": lambda f, x, *s: f.batch_norm(
        x, ones(x, 4, requires_grad=True), s[1], training=True
    ),
    "groups do not divide": lambda f, x, *s: f.group_norm(x, 3),
    "no groups": lambda f, x, *s: f.group_norm(x, 0),
    "a vector": lambda f, x, *s: f.group_norm(x[0, :, 0], 2),
    "integers": lambda f, x, *s: f.batch_norm(x.long(), *s, training=True),
    "narrow weight": lambda f, x, *s: f.group_norm(x, 2, ones(x, 4, dtype=BF16)),
    "negative eps": lambda f, x, *s: f.batch_norm(x, *s, training=True, eps=-1.0),
}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", BAD)
def test_bad_input_raises_what_torch_raises(backend, device, name, last):
    x = Case("batch", (2, 4, 3), last).inputs(device)[0]
    statistics = torch.ones(2, 4, device=device)
    oracle.assert_raises_like(
        lambda: BAD[name](fused, x, *statistics), lambda: BAD[name](F, x, *statistics.clone())
    )
    assert statistics.eq(1).all()


@pytest.mark.parametrize(
    ("fusion", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, "unknown activation"),
        ({"dropout_p": 1.5}, ValueError, "between 0 and 1"),
        ({"out_dtype": torch.int32}, TypeError, "floating-point"),
        ({"residual": torch.ones(2, 4, 5)}, RuntimeError, "must match the size"),
        ({"residual": torch.ones(2, 4, 3, device="meta")}, RuntimeError, "device"),
    ],
)
@pytest.mark.parametrize("norm", [fused.batch_norm, fused.instance_norm])
def test_a_bad_fusion_raises_before_anything_is_tracked(
    backend, device, norm, fusion, error, message
):
    statistics = torch.ones(2, 4, device=device)
    with pytest.raises(error, match=message):
        norm(randn(2, 4, 3, device=device), *statistics, None, None, True, **fusion)
    assert statistics.eq(1).all()
