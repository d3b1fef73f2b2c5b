"""Records checkpoints and pickles with the fusedopt that is imported, for later releases to open.

    PYTHONPATH=<a checkout of the release> python tests/released/record.py

It writes `<version>.zip` beside itself. Run it once for a release, on the oldest torch supported.
"""

import copy
import io
import zipfile
from pathlib import Path

import torch
from torch import nn

import fusedopt

EVERYTHING = {"master_weights": True, "state_dtype": torch.int8, "ema_decay": 0.9}
EVERYTHING |= {"max_grad_norm": 5.0, "l1_decay": 0.01, "fused": True}
# An optimizer, its weights' dtype and its options.
RUNS = {
    "fp32": ("AdamW", torch.float32, {"amsgrad": True}),
    "fp32 with bf16 state": ("Adadelta", torch.float32, {"state_dtype": torch.bfloat16}),
    "bf16": ("SGD", torch.bfloat16, {}),
    "bf16 nearest": ("Adagrad", torch.bfloat16, {"rounding": "nearest"}),
    "bf16 with fp32 state": ("RMSprop", torch.bfloat16, {"state_dtype": torch.float32}),
    "bf16 master": ("Adam", torch.bfloat16, {"master_weights": True}),
    "fp16": ("AdamW", torch.float16, {}),
    "fp16 without a step count": ("Momentum", torch.float16, {}),
    "fp16 master": ("AdamW", torch.float16, {"master_weights": True}),
    "int8 channels-last momentum": ("NAG", torch.bfloat16, {"state_dtype": torch.int8}),
    "everything": ("AdamW", torch.bfloat16, EVERYTHING),
}


def pattern(like, phase):
    """Values that repeat, so that the file is small."""
    return (torch.arange(like.numel()) % 64 * 1.7 + phase).sin().view(like.shape).to(like)


def step(optimizer, number):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.empty_like(param).copy_(pattern(param, number))
    optimizer.step()
    optimizer.zero_grad()


def recorded_run(name, dtype, options):
    shape = (16, 16, 4, 4) if options.get("state_dtype") is torch.int8 else (5, 7)
    weight = pattern(torch.empty(shape, dtype=dtype), 9)
    if name == "NAG":
        weight = weight.contiguous(memory_format=torch.channels_last)
    params = [nn.Parameter(weight), nn.Parameter(torch.ones(3, dtype=dtype))]
    optimizer = getattr(fusedopt, name)(params, lr=0.05, **options)
    step(optimizer, 0), step(optimizer, 1)
    record = {
        "weights": [param.detach() for param in params],
        "checkpoint": optimizer.state_dict(),
        "exported": optimizer.export_state_dict(),
        "masters": list(map(optimizer.master_weight, params)),
    }
    later = copy.deepcopy(optimizer)
    step(later, 2)
    record["next weights"] = [param.detach() for param in later.param_groups[0]["params"]]
    return record, optimizer


def recorded_modules():
    layers = fusedopt.nn
    encoder = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)
    convolutions = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
    for model in (encoder, convolutions):
        fusedopt.fuse(model)
    shapes = {
        "LayerNorm": (layers.LayerNorm(8), (3, 8)),
        "RMSNorm": (layers.RMSNorm(8), (3, 8)),
        "GroupNorm": (layers.GroupNorm(2, 4), (3, 4, 5)),
        "Dropout": (layers.Dropout(0.25), (3, 8)),
        "fused encoder": (encoder, (2, 3, 8)),
        "fused convolutions": (convolutions, (3, 4, 5)),
    }
    for kind in ("BatchNorm", "InstanceNorm"):
        for dims in (1, 2, 3):
            layer = getattr(layers, f"{kind}{dims}d")(4, affine=True, track_running_stats=True)
            shapes[type(layer).__name__] = layer, (2, 4, *[3] * dims)
    cases = {name: (module, (torch.randn(shape),)) for name, (module, shape) in shapes.items()}
    loss = layers.CrossEntropyLoss(torch.rand(8), label_smoothing=0.1)
    cases["CrossEntropyLoss"] = loss, (torch.randn(3, 8), torch.tensor([1, -100, 7]))
    for name, (module, inputs) in cases.items():
        for param in module.parameters():
            nn.init.uniform_(param, -1, 1)
        module(*inputs)  # moves the running statistics
        yield name, (module, inputs, module.eval()(*inputs).detach())


def main():
    torch.manual_seed(0)
    items = {f"modules/{name}": case for name, case in recorded_modules()}
    for name, run in RUNS.items():
        items[f"checkpoints/{name}"], items[f"optimizers/{name}"] = recorded_run(*run)
    path = Path(__file__).with_name(f"{fusedopt.__version__}.zip")
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for name, item in items.items():
            torch.save(item, file := io.BytesIO())
            archive.writestr(name, file.getvalue())


if __name__ == "__main__":
    main()
