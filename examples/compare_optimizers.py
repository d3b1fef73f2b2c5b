"""Fit exp(-x^2) cos(10x) with a small network, once for each optimizer, and plot the race."""

import argparse
from dataclasses import dataclass, field

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import fusedopt

OPTIMIZERS = ["SGD", "Momentum", "Adam"]
MORE_OPTIMIZERS = ["NAG", "Adagrad", "Adadelta", "RMSprop", "AdamW"]
POINTS, BATCH, LEARNING_RATE = 10_000, 64, 0.01
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
GRID = torch.linspace(-3, 3, 600)[:, None]


def wave(x: Tensor) -> Tensor:
    return torch.exp(-(x**2)) * torch.cos(10 * x)


def network() -> nn.Module:
    layers = [nn.Linear(1, 64), nn.Linear(64, 64), nn.Linear(64, 1)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


@dataclass
class Run:
    """By step: the error on all points, and now and then the fitted curve."""

    losses: dict[int, float] = field(default_factory=dict)
    fits: dict[int, Tensor] = field(default_factory=dict)

    @property
    def final_loss(self) -> float:
        """The median of the last tenth: at a constant learning rate the loss keeps jumping."""
        return torch.tensor(list(self.losses.values())[-10:]).median().item()


def train(name: str, x: Tensor, y: Tensor, steps: int) -> Run:
    torch.manual_seed(1)  # every optimizer gets the same weights and the same batches
    model, run = network().to(DEVICE), Run()
    batches = torch.randint(POINTS, (steps, BATCH)).to(DEVICE)
    optimizer = getattr(fusedopt, name)(model.parameters(), lr=LEARNING_RATE)
    for step, batch in enumerate(tqdm(batches, desc=f"{name:8}", unit="step"), 1):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
        optimizer.step()
        with torch.no_grad():
            if step % max(1, steps // 100) == 0:
                run.losses[step] = nn.functional.mse_loss(model(x), y).item()
            if step in (steps // 100, steps // 10, steps // 3, steps):
                run.fits[step] = model(GRID.to(DEVICE)).cpu()
    return run


def plot(runs: dict[str, Run], x: Tensor, y: Tensor, path: str) -> None:
    figure = Figure(figsize=(13, 7), layout="constrained")
    steps = list(next(iter(runs.values())).fits)
    axes = figure.subplot_mosaic([steps, ["loss"] * len(steps)])
    for step in steps:
        axes[step].plot(x[:1500].cpu(), y[:1500].cpu(), ".", color="0.8", markersize=2)
        axes[step].set(title=f"after {step:,} steps", xlabel="x", ylim=(-1.2, 1.2))
    for number, (name, run) in enumerate(runs.items()):
        for step, fit in run.fits.items():
            axes[step].plot(GRID, fit, color=f"C{number}", linewidth=1)
        axes["loss"].semilogy(run.losses.keys(), run.losses.values(), f"C{number}", label=name)
    axes["loss"].axhline(0.03**2, color="0.5", linestyle=":", label="noise in the data")
    axes["loss"].set(xlabel="step", ylabel="mean squared error")
    axes["loss"].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="race all eight optimizers")
    parser.add_argument("--short", action="store_true", help="take 200 steps, not 10,000")
    parser.add_argument("--plot", default="compare_optimizers.png", help="where to save the plot")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # more only slow down a network this small
    torch.manual_seed(0)
    x = torch.empty(POINTS, 1).uniform_(-3, 3)
    x, y = x.to(DEVICE), (wave(x) + 0.03 * torch.randn_like(x)).to(DEVICE)
    names = OPTIMIZERS + MORE_OPTIMIZERS * arguments.all
    runs = {name: train(name, x, y, 200 if arguments.short else 10_000) for name in names}
    for name in sorted(runs, key=lambda name: runs[name].final_loss):
        print(f"{name:8} mean squared error {runs[name].final_loss:.5f}")
    plot(runs, x, y, arguments.plot)
    print(f"Saved {arguments.plot}")


if __name__ == "__main__":
    main()
