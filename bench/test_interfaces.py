"""Every layer through every interface, on sizes that nothing was tuned to, beside plain torch."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor, nn

import fusedopt
from bench.blocks import BLOCKS, AddLayerNorm, Block
from bench.layers import DEPTH, DTYPE, LAYOUTS, Layer, Shape, assert_agree, both_ways, widened
from bench.race import FULL, GPU, Case, Race
from bench.timing import DEVICE, ON_GPU, Work
from examples.cuda_graph import captured

ROWS, IMAGES = ((8192, 2048), (32, 256, 56, 56)) if ON_GPU else ((1024, 512), (16, 64, 28, 28))
SIZES: dict[str, tuple[Shape, Shape]] = {  # of rows, and of images
    "small": ((512, 768) if ON_GPU else (64, 256), (8, 64, 14, 14)),
    "awkward": ((2311, 1004), (23, 96, 33, 31)),
    "usual": (ROWS, IMAGES),
    "tenfold": ((10 * ROWS[0], *ROWS[1:]), (10 * IMAGES[0], *IMAGES[1:])),
}


def fused_in_place(block: Block) -> Layer:
    assert fusedopt.fuse(block, linear_loss=True).fused
    return block


def functional(block: Block) -> Layer:
    return block.fused or fused_in_place(block)


class Interface(NamedTuple):
    call: Callable[[Block], Layer]
    layers: Any = nn
    compiled: bool = False  # and so is the peer
    in_graph: bool = False  # the same
    backend: str | None = None


INTERFACES = {
    "functional": Interface(functional),
    "module": Interface(lambda block: block, fusedopt.nn),
    "fuse": Interface(fused_in_place),
    "compiled": Interface(functional, compiled=True),
    "graph": Interface(functional, in_graph=True),
    "triton": Interface(functional, backend="triton"),  # also where the default is torch's layer
    "torch": Interface(functional, backend="torch"),
}
EAGER = Interface(lambda block: block)


def cases() -> Iterator[Any]:
    for kind in BLOCKS:
        homes = [child.__module__ for child in kind(fusedopt.nn, (1, 32)).children()]
        absent = {"module": "fusedopt" not in str(homes), "functional": kind.fused is None}
        layouts = LAYOUTS if kind.images else ["contiguous"]
        for layout, size, name in itertools.product(layouts, SIZES, INTERFACES):
            interface = INTERFACES[name]
            needs_gpu = interface.in_graph or interface.backend is not None
            quick = size == "small" and (name == "module" or kind is AddLayerNorm)
            marks = [GPU] * needs_gpu + [FULL] * (interface.compiled or not quick)
            label = "-".join([kind.__name__, *[layout] * kind.images, size, name])
            if not absent.get(name):
                yield pytest.param(kind, layout, size, interface, marks=marks, id=label)


class Contender:
    """A block with inputs and parameters of its own, which equal every other contender's."""

    def __init__(
        self, kind: type[Block], shape: Shape, layout: str, interface: Interface, wide: bool = False
    ) -> None:
        torch.manual_seed(0)
        with DEVICE:
            self.block = kind(interface.layers, shape).to(DTYPE)
            operands = [torch.randn(shape, dtype=DTYPE) for _ in range(kind.operands)]
        self.operands = [x.to(memory_format=LAYOUTS[layout]).requires_grad_() for x in operands]
        if wide:
            self.block, self.operands = self.block.float(), widened(self.operands)
        self.interface, self.layer = interface, interface.call(self.block)
        if interface.compiled:
            self.layer = torch.compile(self.layer, dynamic=False)

    def outputs(self, calls: int = 1) -> tuple[Tensor, ...]:
        results = [self.layer(*self.operands) for _ in range(calls)]
        return tuple(y for each in results for y in (each if isinstance(each, tuple) else [each]))

    def work(self, calls: int) -> Work:
        """Every contender gets the same upstream values, in the layout of its own outputs."""
        outputs = [y.detach() for y in self.outputs()]
        torch.manual_seed(1)
        upstream = [y.clone().copy_(torch.randn(y.shape, device=DEVICE).to(DTYPE)) for y in outputs]
        inputs = [*self.operands, *self.block.parameters()]
        work = both_ways(lambda *_: self.outputs(calls), inputs, upstream * calls)
        return captured(lambda: [t.detach() for t in work()]) if self.interface.in_graph else work

    def results(self) -> list[Tensor]:
        """Dropout runs, but drops nothing. `test_layers.py` checks it with a mask."""
        with pytest.MonkeyPatch.context() as patch:
            if hasattr(self.block, "dropout"):
                patch.setattr(self.block.dropout, "p", 1e-12)
            return [result.detach().clone() for result in self.work(1)()]


@pytest.mark.parametrize(("kind", "layout", "size", "interface"), list(cases()))
def test_layer(race: Race, kind: type[Block], layout: str, size: str, interface: Interface) -> None:
    torch.compiler.reset()
    shape, calls = SIZES[size][kind.images], DEPTH if size == "small" else 1
    contender = functools.partial(Contender, kind, shape, layout)
    ours = contender(interface)
    theirs = contender(EAGER._replace(compiled=interface.compiled, in_graph=interface.in_graph))
    peer = "compile" if interface.compiled else "eager" + " in a graph" * interface.in_graph
    with fusedopt.use_backend(interface.backend) if interface.backend else contextlib.nullcontext():
        assert_agree(*(c.results() for c in (ours, contender(EAGER, True), contender(EAGER))))
        works = ours.work(calls), {peer: theirs.work(calls)}
        feature = f"{kind.__name__}, {layout}" if kind.images else kind.__name__
        race(Case(feature, math.prod(shape), *works, speedup_targets={peer: 1.0}, repeats=calls))
