"""Trains a small transformer in each storage mode, beside fp32 torch.optim.AdamW.

It predicts the bytes of Python's own reference manual. Every mode computes in fp32, so that only
the storage of weights, gradients and moments differs.
"""

import argparse
import functools
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import fusedopt
from bench.timing import DEVICE

REFERENCE = "fp32, torch.optim"
MODES: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    REFERENCE: (torch.float32, {}),
    "fp32, bf16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "fp32, int8 state": (torch.float32, {"state_dtype": torch.int8}),
    "bf16": (torch.bfloat16, {}),
    "bf16, master weights": (torch.bfloat16, {"master_weights": True}),
    "bf16, int8 state": (torch.bfloat16, {"state_dtype": torch.int8}),
    "fp16": (torch.float16, {}),
    "fp16, master weights": (torch.float16, {"master_weights": True}),
    "bf16, nearest rounding": (torch.bfloat16, {"rounding": "nearest"}),
}
WIDTH, LENGTH, BATCH, EVALUATIONS = 64, 32, 16, 10


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(128, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, text: Tensor) -> Tensor:
        """The loss on each row's next bytes."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, text.device)
        x = self.bytes(text[:, :-1]) + self.places.weight
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


@functools.cache
def corpus() -> tuple[Tensor, Tensor]:
    """Rows of text to train on, and 256 others."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split()).encode("ascii", "ignore")
    rows = torch.tensor(list(text)).unfold(0, LENGTH + 1, LENGTH + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(DEVICE)
    return rows[256:], rows[:256]


def train(mode: str, seed: int, steps: int) -> list[float]:
    """The held-out loss at even intervals."""
    (dtype, options), (rows, held_out) = MODES[mode], corpus()
    torch.manual_seed(seed)
    model = Transformer().to(DEVICE, dtype)
    library = torch.optim if mode == REFERENCE else fusedopt
    optimizer = library.AdamW(model.parameters(), lr=3e-3, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def loss(text: Tensor) -> Tensor:
        weights = {name: weight.float() for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, text)

    curve = []
    for step, batch in enumerate(torch.randint(len(rows), (steps, BATCH)), 1):
        loss(rows[batch]).backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step()
        if step % (steps // EVALUATIONS) == 0:
            curve.append(loss(held_out).item())
    return curve


def plot(curves: dict[str, Tensor], steps: int, path: str) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    whole, gap = figure.subplots(1, 2)
    at, reference = torch.linspace(steps / EVALUATIONS, steps, EVALUATIONS), curves[REFERENCE]
    low, high = (reference - reference.mean(0)).aminmax(dim=0)
    gap.fill_between(at, low, high, color="0.88", label="range of the fp32 seeds")
    for mode, runs in curves.items():
        whole.plot(at, runs.mean(0))
        gap.plot(at, runs.mean(0) - reference.mean(0), label=mode)
    whole.set(xlabel="step", ylabel="held-out loss, mean of seeds")
    gap.set(xlabel="step", ylabel="difference from fp32")
    figure.legend(loc="outside right center")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--plot", default="convergence.png")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    curves = {
        mode: torch.tensor([train(mode, seed, arguments.steps) for seed in range(arguments.seeds)])
        for mode in tqdm(MODES, unit="mode")
    }
    rows = [(mode, runs[:, -1].mean(), *runs[:, -1].aminmax()) for mode, runs in curves.items()]
    print(tabulate(rows, ["mode", "final loss", "lowest seed", "highest seed"], "github", ".3f"))
    plot(curves, arguments.steps, arguments.plot)


if __name__ == "__main__":
    main()
