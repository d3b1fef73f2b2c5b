"""The table of optimizers, and ways to run one beside its torch class."""

import collections
import copy

import torch

import fusedopt

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# One whole chunk of either kernel with a ragged tail, a small matrix, one element and none.
SHAPES = [(2, 1050), (5, 3), (), (0,)]
CODED_SHAPES = [(3, 1391), (7,)]  # large enough for 8-bit state, with a short last block

# The eight optimizers, with the options of each that need no other kernel.
EIGHT = {
    "SGD": {"lr": 0.1},
    "Momentum": {"lr": 0.1, "dampening": 0.2},
    "NAG": {"lr": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "Adadelta": {"lr": 0.7, "rho": 0.8, "eps": 1e-3},
    "RMSprop": {"lr": 0.01, "alpha": 0.9, "eps": 1e-3},
    "Adam": {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-3},
    "AdamW": {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1},
}
VARIANTS = {
    **{name: (name, {}) for name in EIGHT},
    **{f"{n}-maximize": (n, {"maximize": True, "weight_decay": 0.2}) for n in EIGHT},
    "RMSprop-centered": ("RMSprop", {"centered": True, "momentum": 0.5}),
    "RMSprop-momentum": ("RMSprop", {"momentum": 0.5}),
    "Adam-amsgrad": ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    "Adam-decoupled": ("Adam", {"decoupled_weight_decay": True, "weight_decay": 0.1}),
    "Adam-no-memory": ("Adam", {"betas": (0.0, 0.0)}),
}


def ours(name, params, **options):
    return getattr(fusedopt, name)(params, **EIGHT[name] | options)


def theirs(name, params, **options):
    momentum = {"Momentum": {"momentum": 0.9}, "NAG": {"momentum": 0.9, "nesterov": True}}
    cls = torch.optim.SGD if name in momentum else getattr(torch.optim, name)
    return cls(params, **momentum.get(name, {}) | EIGHT[name] | options)


def parameters(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    values = (torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(value.to(DEVICE, dtype)) for value in values]


def copies(params, dtype=None):
    return [torch.nn.Parameter(p.detach().to(dtype or p.dtype, copy=True)) for p in params]


def held(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(seed, *optimizers, scale=1.0):
    """The same gradients for each, as the first one's dtypes round them."""
    generator = torch.Generator().manual_seed(100 + seed)
    for params in zip(*map(held, optimizers), strict=True):
        grad = (torch.randn(params[0].shape, generator=generator) * scale).to(params[0].dtype)
        for param in params:
            param.grad = torch.empty_like(param).copy_(grad)


def train(*optimizers, steps=range(3)):
    for seed in steps:
        give_gradients(seed, *optimizers)
        for optimizer in optimizers:
            optimizer.step()


def snapshot(optimizer):
    """Copies of the weights and the saved state, by name."""
    state = optimizer.state_dict()["state"]
    found = {f"{i}.{key}": value for i in state for key, value in state[i].items()}
    found |= {f"{i}.weight": param.detach() for i, param in enumerate(held(optimizer))}
    return copy.deepcopy(found)


def assert_identical(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def assert_near(got, wanted, roundings=16):
    """Each element is within so many roundings of the largest of its kind, such as any weight."""
    assert got.keys() == wanted.keys()
    largest = collections.defaultdict(float)
    for key, exact in wanted.items():
        kind = str(key).split(".")[-1]
        largest[kind] = max([largest[kind], *exact.to_dense().abs().flatten().tolist()])
    for key, value in got.items():
        value, exact = (t.to_dense().cpu() for t in (value, wanted[key]))
        allowed = roundings * torch.finfo(value.dtype).eps * largest[str(key).split(".")[-1]]
        wide = torch.promote_types(value.dtype, torch.float64)
        torch.testing.assert_close(
            value.to(wide), exact.to(wide), rtol=0, atol=allowed, msg=lambda m, k=key: f"{k}: {m}"
        )


def assert_follows(optimizer, reference, roundings=16):
    assert_near(snapshot(optimizer), snapshot(reference), roundings)


def pair(name, shapes=SHAPES, dtype=torch.float32, extras=None, **options):
    """Ours, with fusedopt's `extras`, and torch's on float64 copies."""
    params = parameters(shapes, dtype)
    # On a GPU torch would choose its list form, whose NAG writes into the gradients.
    reference = theirs(name, copies(params, torch.float64), foreach=False, **options)
    return ours(name, params, **options, **extras or {}), reference
