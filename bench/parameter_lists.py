"""The shapes of real models' parameters."""

import functools
import math
import random

import torch

Shapes = list[tuple[int, ...]]

_GPT2_BLOCK = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,)]
_GPT2_BLOCK += [(768,), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
_LLAMA_BLOCK = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
_LLAMA_BLOCK += [(8192, 2048), (8192, 2048), (2048, 8192), (2048,), (2048,)]
_RANDOM = random.Random(0)
_WRITTEN: dict[str, Shapes] = {
    "mlp": [(64, 1), (64,), (64, 64), (64,), (1, 64), (1,)],
    "gpt2": [(50257, 768), (1024, 768), *_GPT2_BLOCK * 12, (768,), (768,)],
    "llama1b": [(128256, 2048), *_LLAMA_BLOCK * 16, (2048,)],
    "gpt2_matrices": [shape for shape in _GPT2_BLOCK if len(shape) == 2] * 12,
    "llama1b_matrices": [shape for shape in _LLAMA_BLOCK if len(shape) == 2] * 16,
    "ragged": [(_RANDOM.randrange(1, 999), _RANDOM.randrange(1, 99)) for _ in range(300)],
    "crumbs": [(_RANDOM.randrange(1, 200),) for _ in range(6000)],
}


@functools.cache
def shapes_of(name: str) -> Shapes:
    """A list named above, a torchvision model, or shapes written as in "4096x1024,1024".

    "resnet50/16" has as many tensors as "resnet50", with a sixteenth of each dimension.
    """
    if "/" in name:
        whole, divisor = name.split("/")
        return [tuple(math.ceil(n / int(divisor)) for n in shape) for shape in shapes_of(whole)]
    if name in _WRITTEN:
        return _WRITTEN[name]
    if name[0].isdigit():
        return [tuple(map(int, shape.split("x"))) for shape in name.split(",")]
    import torchvision

    with torch.device("meta"):
        return [tuple(param.shape) for param in torchvision.models.get_model(name).parameters()]


def size_of(name: str) -> int:
    return sum(map(math.prod, shapes_of(name)))
