"""A property, an item or an operator may run a model's code, which must find nothing pending."""

import collections
import enum
import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from tests.fusion import compare
from tests.fusion.blocks import Parts, block, inputs

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.usefixtures("references"),
    pytest.mark.parametrize("tape_language", ["Python", "C++"], indirect=True),
]


def doubler(*names, answer=1, base=object):
    """Makes an object, from a tensor, whose special methods of these names double the tensor."""

    def make(tensor):
        def method(*_):
            tensor.mul_(2)
            return answer

        return type("Doubler", (base,), dict.fromkeys(names, method))()

    return make


class Properties:
    def __init__(self, tensor):
        self.tensor = tensor

    @property
    def value(self):
        self.tensor.mul_(2)
        return 1

    shape, lazy = value, functools.cached_property(value.fget)

    @property
    def function(self):
        return self.value and torch.neg

    @property
    def missing(self):
        self.tensor.mul_(2)
        raise AttributeError

    def __getattr__(self, name):
        return self.value


class Derived(Properties):
    @property
    def value(self):
        return super().value


class Intercepting(Properties):
    value = 1

    def __getattribute__(self, name):
        if name == "value":
            self.tensor.mul_(2)
        return super().__getattribute__(name)


class Keywords(Properties):
    def keys(self):
        return self.value and []


KEPT = []


def proxied(tensor):
    KEPT[:] = [Properties(tensor)]
    return weakref.proxy(KEPT[0])


def read_value(thing, x):
    return thing.value


def read_shape(thing, x):
    return thing.shape


def read_lazy(thing, x):
    return thing.lazy


def read_missing(thing, x):
    return thing.missing + thing.absent


def read_by_name(thing, x):
    return getattr(thing, "value", 0) + hasattr(thing, "absent")


def call_property(thing, x):
    return thing.function(x * 3)


def index(thing, x):
    return thing[0]


def index_a_member(thing, x):
    return [thing][0][0]


def branch(thing, x):
    return 2 if thing else 3


def length(thing, x):
    return len(thing)


def add(thing, x):
    return thing + 1


def member(thing, x):
    return 1 in thing


def compare_items(thing, x):
    things = (thing,)
    return things == (0,)


def text(thing, x):
    return len(f"{thing}") + len("%s" % (thing,))  # noqa: UP031


def loop(thing, x):
    for _ in thing:
        return 1
    return 2


def filtered(thing, x):
    keys = (0,)
    return len([key for key in keys if thing[key]])


def unpacked(thing, x):
    return len(dict(**thing))


CASES = {
    "a property": (Properties, read_value),
    "a property with a tensor's name": (Properties, read_shape),
    "a cached property": (Properties, read_lazy),
    "a base class's property": (Derived, read_value),
    "a proxy": (proxied, read_value),
    "__getattr__": (Properties, read_missing),
    "__getattribute__": (Intercepting, read_value),
    "getattr": (Properties, read_by_name),
    "a property that is called": (Properties, call_property),
    "__getitem__": (doubler("__getitem__"), index),
    "__missing__": (doubler("__missing__", base=dict), index_a_member),
    "a defaultdict": (lambda t: collections.defaultdict(lambda: t.mul_(2).ndim), index),
    "__bool__": (doubler("__bool__", answer=True), branch),
    "__len__": (doubler("__len__"), length),
    "__add__": (doubler("__add__"), add),
    "__contains__": (doubler("__contains__"), member),
    "__eq__": (doubler("__eq__"), compare_items),
    "__str__": (doubler("__str__", answer="a"), text),
    "__iter__": (doubler("__iter__", answer=iter(()), base=list), loop),
    "a comprehension": (doubler("__getitem__"), filtered),
    "keys": (lambda t: type("K", (Keywords,), {"__getitem__": len})(t), unpacked),
}


def around_hidden_code(self, x, y):
    thing = self.make(y)
    return self.norm(x + y) + self.use(thing, y)


@pytest.mark.parametrize("name", CASES)
def test_hidden_code_writes_after_the_operations_before_it(name):
    model = block(around_hidden_code)
    twin = compare.fused_copy(model)
    for each in (model, twin):
        each.make, each.use = CASES[name]
    for _ in range(3):
        compare.assert_same_step(model, twin, inputs())


class Decaying(Parts):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.ones(6))

    @property
    def scale(self):
        self.shift.mul_(0.5)
        return self.bn.running_mean.sum()

    def forward(self, x, y):
        return self.bn(x + self.shift) * self.scale


def test_a_property_finds_buffers_as_torch_leaves_them():
    model = compare.shaken(Decaying())
    compare.assert_same_step(model, compare.fused_copy(model), inputs())


def test_a_parametrization_draws_in_its_turn():
    def forward(self, x, y):
        return F.linear(self.drop(self.norm(x)), self.linear.weight)

    model = block(forward)
    twin = compare.fused_copy(model)
    for each in (model, twin):
        parametrize.register_parametrization(each.linear, "weight", nn.Dropout(), unsafe=True)
    compare.assert_same_step(model, twin, inputs())


def test_a_property_that_is_added_later_is_noticed():
    cls = type("Late", (), {"value": 1, "__init__": Properties.__init__})
    model = block(around_hidden_code)
    twin = compare.fused_copy(model)
    for each in (model, twin):
        each.make, each.use = cls, read_value
    for value in (1, 1, Properties.value):
        cls.value = value
        compare.assert_same_step(model, twin, inputs())


Layout = enum.Enum("Layout", "FIRST LAST", type=str)


class Tame(Parts):
    layout = Layout.FIRST

    @property
    def factor(self):
        return self.settings["factor"] / len(self.layers)

    def forward(self, x, y, **options):
        x = self.linear(x) * self.factor
        quiet = {"mask"}
        if self.layout == Layout.LAST or [name for name in options if name not in quiet]:
            return x
        return self.layers[0](x + y) if self.layers and "factor" in self.settings else x


def test_a_property_or_a_container_that_only_reads_ends_no_run(planned):
    model = Tame()
    model.settings, model.layers = {"factor": 0.3}, nn.ModuleList([nn.LayerNorm(6)])
    compare.assert_same_step(model, compare.fused_copy(model), inputs())
    assert planned == ["bias + mul + add + layer_norm"]
