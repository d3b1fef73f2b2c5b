"""How each regularizer changes the gap between training and test error, on 200 small digits."""

import argparse
import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torchvision.transforms import v2
from tqdm import tqdm

import fusedopt
from fusedopt.nn.functional import cross_entropy

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
Data = tuple[Tensor, Tensor]
SPLITS = {"train": 200, "validation": 200, "other": 600, "test": 797}
CHANNELS, FEATURES = 16, 64


@dataclass(frozen=True)
class Technique:
    """One change to the plain run."""

    options: dict[str, Any] = field(default_factory=dict)  # for the optimizer
    norm: Callable[[], nn.Module] = nn.Identity
    dropout: float = 0
    augment: Callable[[Tensor, Tensor], Data] = lambda images, labels: (images, labels)
    weight_noise: float = 0
    label_smoothing: float = 0
    batch_size: int = 32
    stops_early: bool = False
    side_task: str | None = None  # on other images, whose digits the network is never told


def each_image(transform: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Data]:
    return lambda images, labels: (torch.stack(list(map(transform, images))), labels)


TECHNIQUES = {
    "nothing": Technique(),
    "L2": Technique({"weight_decay": 3e-3}),
    "L1": Technique({"l1_decay": 0.1, "l1_proximal": True}),
    "max-norm": Technique({"max_weight_norm": 0.7}),
    "dropout": Technique(dropout=0.5),
    "input noise": Technique(augment=v2.GaussianNoise(sigma=0.2)),
    "weight noise": Technique(weight_noise=0.05),
    "label smoothing": Technique(label_smoothing=0.1),
    "Mixup": Technique(augment=v2.MixUp(num_classes=10)),
    "CutMix": Technique(augment=v2.CutMix(num_classes=10)),
    "Cutout": Technique(augment=each_image(v2.RandomErasing(scale=(0.05, 0.2), ratio=(1, 1)))),
    "BatchNorm": Technique(norm=lambda: fusedopt.nn.BatchNorm2d(CHANNELS)),
    "GroupNorm": Technique(norm=lambda: fusedopt.nn.GroupNorm(4, CHANNELS)),
    "InstanceNorm": Technique(norm=lambda: fusedopt.nn.InstanceNorm2d(CHANNELS, affine=True)),
    "LayerNorm": Technique(norm=lambda: fusedopt.nn.LayerNorm([CHANNELS, 8, 8])),
    "RMSNorm": Technique(norm=lambda: fusedopt.nn.RMSNorm([CHANNELS, 8, 8])),
    "batch of 4": Technique(batch_size=4),
    "batch of 200": Technique(batch_size=200),
    "early stopping": Technique(stops_early=True),
    "second task": Technique(side_task="parity"),
    "reconstruction": Technique(side_task="pixels"),
}


class Network(nn.Module):
    """One trunk, with a head for the digit and one for each side task."""

    def __init__(self, technique: Technique) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            *(nn.Conv2d(1, CHANNELS, 3, padding=1), technique.norm(), nn.ReLU(), nn.Flatten()),
            *(
                nn.Linear(CHANNELS * 64, FEATURES),
                nn.ReLU(),
                fusedopt.nn.Dropout(technique.dropout),
            ),
        )
        sizes = {"digit": 10, "parity": 2, "pixels": 64}
        self.heads = nn.ModuleDict({task: nn.Linear(FEATURES, n) for task, n in sizes.items()})

    def forward(self, images: Tensor, task: str = "digit") -> Tensor:
        return self.heads[task](self.trunk(images))


def split_digits() -> dict[str, Data]:
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    images, digits = (pixels / 16).float().view(-1, 1, 8, 8).to(DEVICE), digits.to(DEVICE)
    parts = torch.randperm(len(digits)).split(list(SPLITS.values()))
    return {name: (images[part], digits[part]) for name, part in zip(SPLITS, parts, strict=True)}


def sample(data: Data, count: int) -> Data:
    chosen = torch.randperm(len(data[0]))[:count]
    return data[0][chosen], data[1][chosen]


def training_loss(model: Network, technique: Technique, data: dict[str, Data]) -> Tensor:
    images, labels = technique.augment(*sample(data["train"], technique.batch_size))
    loss = cross_entropy(model(images), labels, label_smoothing=technique.label_smoothing)
    others, digits = sample(data["other"], 32)
    if technique.side_task == "parity":
        return loss + cross_entropy(model(others, "parity"), digits % 2)
    if technique.side_task == "pixels":
        return loss + 10 * nn.functional.mse_loss(model(others, "pixels"), others.flatten(1))
    return loss


@torch.no_grad()
def evaluate(model: Network, data: Data) -> tuple[float, float]:
    """The percentage of wrong answers, and the cross-entropy."""
    logits = model.eval()(data[0])
    wrong = logits.argmax(1) != data[1]
    return 100 * wrong.float().mean().item(), cross_entropy(logits, data[1]).item()


def run(technique: Technique, seed: int, steps: int) -> list[float]:
    """Error and loss in training, the same in the test, and the percentage of zero weights."""
    torch.manual_seed(seed)
    data, model = split_digits(), Network(technique).to(DEVICE)
    optimizer = fusedopt.Adam(model.parameters(), lr=3e-3, **technique.options)
    best, lowest = model, float("inf")
    for step in range(steps):
        optimizer.zero_grad()
        noise = fusedopt.weight_noise(model.parameters(), technique.weight_noise)
        with noise if technique.weight_noise else contextlib.nullcontext():
            training_loss(model.train(), technique, data).backward()
        optimizer.step()
        checks = technique.stops_early and step % 10 == 0
        if checks and (loss := evaluate(model, data["validation"])[1]) < lowest:
            best, lowest = copy.deepcopy(model), loss
    zeros = nn.utils.parameters_to_vector(best.trunk.parameters()).eq(0).float().mean().item()
    return [*evaluate(best, data["train"]), *evaluate(best, data["test"]), 100 * zeros]


def plot(results: dict[str, Tensor], path: str) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    names, runs = list(results), torch.stack(list(results.values()))
    labels = "wrong answers, %", "cross-entropy"
    for column, (axes, label) in enumerate(
        zip(figure.subplots(1, 2, sharey=True), labels, strict=True)
    ):
        train, test = runs[:, :, column].mean(1), runs[:, :, column + 2].mean(1)
        axes.hlines(names, train, test, color="0.8")
        axes.plot(train, names, "o", label="training")
        axes.plot(test, names, "o", label="test")
        axes.axvline(test[0], color="C1", linestyle=":", label="test, with nothing")
        axes.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="take a few steps, as a check")
    parser.add_argument("--plot", default="regularization.png", help="where to save the plot")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # more only slow down a network this small
    seeds, steps = (2, 5) if arguments.short else (4, 500)
    results = {
        name: torch.tensor([run(technique, seed, steps) for seed in range(seeds)])
        for name, technique in tqdm(TECHNIQUES.items(), unit="technique")
    }
    print(f"Means of {seeds} seeds. The change is in test error, with twice its standard error.")
    print(f"{'':16}{'train %':>8}{'test %':>8}{'change':>14}{'test loss':>11}{'zeros %':>9}")
    for name, runs in results.items():
        train, _, test, loss, zeros = runs.mean(0).tolist()
        change = runs[:, 2] - results["nothing"][:, 2]  # a seed fixes the split and the start
        shown = f"{change.mean():+.1f} +- {2 * change.std() / seeds**0.5:.1f}"
        print(f"{name:16}{train:8.1f}{test:8.1f}{shown:>14}{loss:11.3f}{zeros:9.0f}")
    plot(results, arguments.plot)
    print(f"Saved {arguments.plot}")


if __name__ == "__main__":
    main()
