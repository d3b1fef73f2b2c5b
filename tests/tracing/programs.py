"""Random elementwise functions, and random operands with every kind of broadcast."""

import random

import torch
import torch.nn.functional as F

# Each is finite, and smooth near almost every point, for any finite argument.
UNARY = [
    *(F.relu, F.relu6, F.gelu, F.silu, F.elu, F.selu, F.mish, F.softplus, F.hardswish),
    *(F.hardtanh, F.softsign, F.tanhshrink, F.softshrink),
    *(torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.cos, torch.square, abs),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.leaky_relu(x, 0.2),
    lambda x: x.clamp(-0.7, 0.9),
    lambda x: x.clamp(min=-0.3),
    lambda x: (x * x + 0.5).rsqrt(),
    lambda x: (x * x + 0.5).log(),
    lambda x: (x * x + 0.5) ** 0.3,
    lambda x: 2 ** x.tanh(),
    lambda x: 1 / (1 + x.abs().sqrt().detach() + x**2),
    lambda x: x.clamp(max=2).exp(),
    lambda x: (x * 2).add_(0.1).relu_(),
    lambda x: 1 - x / 3,
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.add(a, b, alpha=0.5),
    lambda a, b: torch.where(a > 0.1, a, b),
    lambda a, b: (a < b) * a + b,
    lambda a, b: a.type_as(b) * b,
    torch.maximum,
    torch.minimum,
]
SHAPE = 3, 4, 8
BROADCASTS = [SHAPE, SHAPE, (8,), (3, 1, 8), (3, 1, 1), (3, 4, 1), (1, 4, 8), (4, 1), ()]


def random_function(seed, operands=4):
    """It reads every operand, and has one or two outputs, which both read the first."""
    draws = random.Random(seed)

    def some_unary():
        return draws.choices(UNARY, k=draws.randrange(3))

    links = [(some_unary(), some_unary(), draws.choice(BINARY)) for _ in range(operands)]
    again, second = draws.randrange(operands), draws.randrange(-operands, operands)

    def function(*given):
        value, trail = given[0], []
        for other, (mine, theirs, join) in zip((*given[1:], given[again]), links, strict=True):
            for step in mine:
                value = step(value)
            for step in theirs:
                other = step(other)
            value = join(value, other)
            trail.append(value)
        return (value, trail[second]) if 0 <= second < operands - 1 else (value,)

    return function


def random_operands(seed, dtypes, operands=4, device="cpu"):
    """The first has the full shape. Some are permuted, or chunks, or need no gradient."""
    draws, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    found = []
    for shape in [SHAPE, *draws.choices(BROADCASTS, k=operands - 1)]:
        order = draws.sample(range(len(shape)), len(shape)) if draws.random() < 0.25 else None
        chunks = 1 + bool(shape and draws.random() < 0.25)
        sizes = [shape[dim] for dim in order or range(len(shape))]
        sizes[-1:] = [size * chunks for size in sizes[-1:]]
        tensor = torch.randn(sizes, generator=generator).to(device, draws.choice(dtypes))
        tensor = tensor.chunk(chunks, -1)[-1] if shape else tensor
        if order:
            tensor = tensor.permute([order.index(dim) for dim in range(len(shape))])
        found.append(tensor.requires_grad_(not found or draws.random() < 0.8))
    return found
