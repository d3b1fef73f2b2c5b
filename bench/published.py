"""The CPU cases that the benchmarks page shows, laid out as its tables.

`python -m bench --publish` times exactly these. They should fit in four minutes on two cores.
"""

from typing import NamedTuple


class Cell(NamedTuple):
    """One figure: the baseline's time over fusedopt's."""

    case: str  # its name in a run's results
    baseline: str
    why_slower: str = ""  # shown if fusedopt turns out slower


Table = dict[str, dict[str, Cell]]  # by row and column
LISTS = {"MLP": "mlp", "ResNet-50": "resnet50"}

MORE_CHECKS = "The operators are much the same as torch's, with more checks around them."
ARITHMETIC = "Decoding and rounding are bound by arithmetic."
LARGE_MEAN = "It guards against a large mean, which torch's kernel gets wrong."


def _optimizer(name: str) -> dict[str, Cell]:
    ways = {"`fused=True`": ("cpp", "torch fused"), "default": ("default", "torch")}
    return {
        f"{label}, {way}": Cell(f"step[{backend}-{model}-{name}]", baseline)
        for way, (backend, baseline) in ways.items()
        for label, model in LISTS.items()
    }


def _beside(case: str, baseline: str, why_slower: str = "") -> dict[str, Cell]:
    """`case` has `{}` for the back end."""
    return {
        "`fused=True`": Cell(case.format("cpp"), baseline),
        "default": Cell(case.format("default"), baseline, why_slower),
    }


def _option(mode: str, why_slower: str = "") -> dict[str, Cell]:
    """The reasons are about passes over memory, so they hold for the large list only."""
    return {
        "MLP": Cell(f"mode[cpp-mlp-{mode}]", "torch fused"),
        "ResNet-50": Cell(f"mode[cpp-resnet50-{mode}]", "torch fused", why_slower),
    }


def _layer(block: str, why_slower: str = "") -> dict[str, Cell]:
    return {
        "function": Cell(f"layer[{block}-usual-functional]", "eager", why_slower),
        "`fuse`": Cell(f"layer[{block}-usual-fuse]", "eager"),
    }


def _model(name: str) -> dict[str, Cell]:
    return {
        "`fuse` and `fusedopt.AdamW`": Cell(f"step[{name}]", "eager"),
        "`fuse` alone": Cell(f"fuse_alone[{name}]", "eager"),
    }


TABLES: dict[str, Table] = {
    "Optimizer": {name: _optimizer(name) for name in ("AdamW", "SGD", "Momentum", "Adagrad")},
    "Beside its peer": {
        "Muon on GPT-2's 48 matrices at a quarter of the width, against torch's": _beside(
            "muon[{}-gpt2_matrices/4]", "torch", "Both spend most of the time in matrix products."
        ),
        "LAMB on the MLP, against timm's": _beside("beside_timm[{}-mlp-LAMB]", "timm"),
        "LAMB on ResNet-50, against timm's": _beside("beside_timm[{}-resnet50-LAMB]", "timm"),
        "Lion on the MLP, against timm's": _beside("beside_timm[{}-mlp-Lion]", "timm"),
        "Lion on ResNet-50, against timm's": _beside("beside_timm[{}-resnet50-Lion]", "timm"),
    },
    "AdamW with": {
        "`max_grad_norm`": _option("clip"),
        "`max_grad_norm` and `ema_decay`": _option("clip, EMA"),
        "`max_weight_norm`": _option("max-norm", "The projection is a second pass."),
        "bf16 weights": _option("bf16"),
        "bf16 and `master_weights`": _option("bf16, master", "Master weights move more bytes."),
        "bf16 and 8-bit state": _option("bf16, 8 bits", ARITHMETIC),
        "fp16 weights": _option("fp16", "Its moments are fp32, and rounding takes arithmetic."),
    },
    "Layer": {
        "Dropout + add + LayerNorm": _layer("AddLayerNorm"),
        "RMSNorm": _layer("RmsNorm"),
        "SwiGLU": _layer("SwiGlu"),
        "Cross-entropy": _layer("CrossEntropy"),
        "BatchNorm + add + ReLU": _layer("BatchNormAddRelu-contiguous", MORE_CHECKS),
        "BatchNorm, channels-last": _layer("BatchNorm-channels_last", LARGE_MEAN),
        "GroupNorm": _layer("GroupNorm-contiguous", LARGE_MEAN),
        "InstanceNorm, channels-last": _layer("InstanceNorm-channels_last"),
    },
    "Training step": {
        "Tiny GPT-2": _model("tiny_gpt2"),
        "Tiny Llama": _model("tiny_llama"),
        "Tiny ResNet-18": _model("tiny_resnet18"),
    },
}

# These have no table of their own. They are timed for the list of where fusedopt is slower.
WEAK_SPOTS = {
    "AdamW on ResNet-50 without `fused=True`, against torch with it": Cell(
        "step[default-resnet50-AdamW]",
        "torch fused",
        "PyTorch's operators make several passes. Pass `fused=True`.",
    ),
    "bf16 AdamW on the MLP with no C++ compiler, against torch's default": Cell(
        "on_torchs_operators[bf16-mlp]", "torch", "Rounding takes dozens of PyTorch calls."
    ),
    "AdamW's `state_dict` on ResNet-50": Cell("habit[default-saving-resnet50]", "torch"),
    "AdamW's `state_dict` on the MLP": Cell("habit[default-saving-mlp]", "torch"),
    "AdamW's `load_state_dict` on ResNet-50": Cell("habit[default-loading-resnet50]", "torch"),
    "AdamW's `load_state_dict` on the MLP": Cell("habit[default-loading-mlp]", "torch"),
    "Making AdamW and its first step on the MLP, against torch's default": Cell(
        "habit[default-first_step-mlp]", "torch", "It makes the plan that later steps reuse."
    ),
    "SGD with sparse gradients": Cell("sparse_gradient[SGD]", "torch", MORE_CHECKS),
}

CELLS = WEAK_SPOTS | {
    f"{row} ({column})" if title != "AdamW with" else f"{title} {row} ({column})": cell
    for title, table in TABLES.items()
    for row, cells in table.items()
    for column, cell in cells.items()
}
CASES = {cell.case for cell in CELLS.values()}
