"""What `help()` shows of the layers."""

import inspect

import pytest

from fusedopt import nn

PUBLIC = [
    getattr(module, name)
    for module in (nn, nn.functional)
    for name in module.__all__
    if name != "functional"
]


@pytest.mark.parametrize("layer", PUBLIC, ids=lambda layer: layer.__name__)
def test_the_docstring_has_an_equation_an_example_and_every_argument(layer):
    wanted = [
        ".. math::",
        ">>> ",
        *(f"    {name}: " for name in inspect.signature(layer).parameters),
    ]
    assert [part for part in wanted if part not in layer.__doc__] == []
