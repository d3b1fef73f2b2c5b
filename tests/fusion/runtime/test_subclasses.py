"""A fused class stands in for its original."""

import abc
import copy
import functools

import pytest
import torch
from torch import nn

import fusedopt
from tests.fusion import compare
from tests.fusion.blocks import Parts, block, chains, inputs, residual_block

pytestmark = pytest.mark.usefixtures("references")


def test_class_attributes_stay_on_the_original_class():
    class Counts(Parts):
        forwards = helped = 0

        @classmethod
        def help(cls):
            cls.helped += 1

        def forward(self, x, y):
            type(self).forwards += 1
            self.help()
            return self.silu(self.bn(x)) * self.__class__.forwards

    model = Counts()
    assert chains(model) == ["batch_norm + silu + mul"]
    for each in (model, Counts(), model):
        each(*inputs())
    assert (Counts.forwards, Counts.helped, model.forwards) == (3, 3, 3)
    type(model).note = "set from outside"
    assert Counts.note == "set from outside"
    del type(model).note
    assert not hasattr(Counts, "note")


def test_a_base_class_is_not_told_of_the_fused_subclass():
    registry = {}

    class Registered(Parts):
        def __init_subclass__(cls, scale=1):
            registry[cls.__name__], cls.scale, forward = cls, scale, cls.forward
            cls.forward = functools.wraps(forward)(lambda *args: forward(*args) * 2)

    class Block(Registered, scale=3):
        def forward(self, x, y):
            return self.silu(self.bn(x)) * self.scale

    model = Block()
    twin = copy.deepcopy(model)
    assert chains(twin) == ["batch_norm + silu + mul"] and registry["Block"] is Block
    compare.assert_same_step(model, twin, inputs())


def test_modules_that_shared_a_class_still_do_and_keep_their_own_chains(launched):
    parts = [[nn.Tanh()], [nn.BatchNorm1d(4), nn.ReLU()], [nn.LayerNorm(6), nn.GELU()]]
    model = nn.Sequential(*(nn.Sequential(*layers) for layers in parts))
    twin = compare.fused_copy(model)
    for each in (twin, copy.deepcopy(twin)):
        assert all(type(part) is type(each) for part in each)
        launched.clear()
        compare.assert_same_step(copy.deepcopy(model), each, inputs()[:1])
        assert launched.keys() == {"channel_norm", "row_norm"}


def test_a_chain_runs_through_a_module_that_has_only_its_relatives_class():
    def forward(self, x, y):
        return self.idle(self.norm(x)), self.busy(y)

    model = block(forward)
    model.idle = nn.Sequential(nn.Linear(6, 6))
    model.busy = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())
    assert chains(model) == ["layer_norm + cast"]
    with torch.autocast("cpu"), compare.Calls(nn.functional.linear) as linear:
        model(*inputs())
    assert linear.arguments[0][0].dtype == torch.bfloat16


def test_a_fused_class_finds_and_makes_instances_of_its_original():
    cls = type(compare.fused_copy(nn.LayerNorm(6)))
    assert cls is not nn.LayerNorm
    assert isinstance(nn.LayerNorm(6), cls) and not isinstance(nn.RMSNorm(6), cls)
    assert type(cls(6)) is nn.LayerNorm


BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d


def is_batch_norm(layer):
    return type(layer) in BATCH_NORMS


def asks_for_identity(self, x, y):
    return self.silu(self.bn(x)) if self.bn.__class__ is nn.BatchNorm1d else y


def asks_in_a_helper(self, x, y):
    return self.silu(self.bn(x)) if is_batch_norm(self.bn) else y


class AsksItsClass(Parts):
    kinds = (nn.BatchNorm1d,)

    def forward(self, x, y):
        return self.silu(self.bn(x)) if type(self.bn) in self.kinds else y


class AsksItself(AsksItsClass):
    kinds = ()

    def __init__(self):
        super().__init__()
        self.kinds = {nn.BatchNorm1d: "normalizes"}


class AsksInItsBase(AsksItsClass):
    def forward(self, x, y):
        return 2 * super().forward(x, y)


class AsksInAStaticMethod(Parts):
    wanted = staticmethod(is_batch_norm)

    def forward(self, x, y):
        return self.silu(self.bn(x)) if any(self.wanted(m) for m in self.children()) else y


@pytest.mark.parametrize(
    "asker",
    [
        *(asks_for_identity, asks_in_a_helper),
        *(AsksItsClass, AsksItself, AsksInItsBase, AsksInAStaticMethod),
    ],
)
def test_a_class_that_the_model_tests_for_exactly_is_left(asker):
    model = asker() if isinstance(asker, type) else block(asker)
    twin = copy.deepcopy(model)
    assert "exact class" in fusedopt.fuse(twin).left["bn"]
    compare.assert_same_step(model, twin, inputs())


class Searching(Parts):
    forward = residual_block

    def train(self, mode=True):
        return super(self.__class__, self).train(mode)


class Introspects(Parts):
    own = 2

    def forward(self, x, y):
        return self.silu(self.bn(x)) * type(self).__dict__.get("own", 1)


class Registers(Parts, metaclass=type("Registry", (type,), {})):
    forward = residual_block


@pytest.mark.parametrize(
    ("cls", "reason"), [(Searching, "super"), (Introspects, "own class"), (Registers, "metaclass")]
)
def test_a_class_that_would_notice_a_subclass_is_left(cls, reason):
    model = cls()
    twin = copy.deepcopy(model)
    assert reason in fusedopt.fuse(twin).left[""]
    compare.assert_same_step(model.eval(), twin.eval(), inputs())


class Abstract(abc.ABC):
    @abc.abstractmethod
    def forward(self, x, y): ...


def test_abstract_classes_can_be_mixed_in_before_and_after():
    model = type("Block", (Abstract, Parts), {"forward": residual_block})()
    assert chains(model) == ["mul + bias + batch_norm + add + relu"] and isinstance(model, Abstract)
    fused = compare.fused_copy(block(residual_block))
    fused.__class__ = type("Mixed", (type(fused), Abstract), {})
    fusedopt.unfuse(fused)
    assert isinstance(fused, Abstract) and not compare.is_fused(fused)


class Slicing(Parts):
    def forward(self, x, y):
        return self.layers[1:](self.layers[:1](self.idle(x)))


class Derived(Slicing):
    def forward(self, x, y):
        return self.silu(self.norm(super().forward(x, y)))


def test_compiled_code_can_call_super_and_slice_a_fused_sequential():
    model, given = Derived(), inputs()
    model.layers = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU())
    model.idle = nn.Sequential(nn.Tanh())
    twin = compare.fused_copy(model)
    twin.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(twin(*given), model(*given))
