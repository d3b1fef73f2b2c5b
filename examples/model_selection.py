"""Cross-validation, bagging and boosting of small networks on scikit-learn's diabetes data."""

import argparse

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.datasets import load_diabetes
from sklearn.ensemble import AdaBoostRegressor, BaggingRegressor
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import GridSearchCV, KFold, train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.utils import resample
from torch import nn
from tqdm import trange

import fusedopt

Data = tuple[np.ndarray, np.ndarray]


class Network(RegressorMixin, BaseEstimator):
    """One hidden layer, as an estimator that scikit-learn can tune and combine."""

    def __init__(
        self, width: int = 32, weight_decay: float = 0, steps: int = 200, random_state: int = 0
    ) -> None:
        self.width, self.weight_decay, self.steps = width, weight_decay, steps
        self.random_state = random_state

    def fit(self, x: np.ndarray, y: np.ndarray) -> "Network":
        torch.manual_seed(self.random_state)
        layers = nn.Linear(x.shape[1], self.width), nn.Tanh(), nn.Linear(self.width, 1)
        self.model_ = nn.Sequential(*layers, nn.Flatten(0)).double()
        optimizer = fusedopt.Adam(self.model_.parameters(), 0.02, weight_decay=self.weight_decay)
        inputs, targets = torch.tensor(x), torch.tensor(y)
        for _ in range(self.steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(self.model_(inputs), targets).backward()
            optimizer.step()
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.model_(torch.tensor(x)).numpy(force=True)


def standardized_split() -> tuple[Data, Data]:
    """Scaled by the training set, so an error of about 1 is that of guessing the mean."""
    train, test = train_test_split(np.column_stack(load_diabetes(return_X_y=True)), random_state=0)
    train, test = map(StandardScaler().fit(train).transform, (train, test))
    return (train[:, :-1], train[:, -1]), (test[:, :-1], test[:, -1])


def choose_decay(network: Network, train: Data, test: Data, axes: Axes) -> Network:
    decays, folds = np.logspace(-4, 0, 9), KFold(5, shuffle=True, random_state=0)
    search = GridSearchCV(
        network,
        {"weight_decay": decays},
        scoring="neg_mean_squared_error",
        cv=folds,
        return_train_score=True,
    ).fit(*train)
    for key, label in (("train", "training folds"), ("test", "held-out fold")):
        axes.semilogx(decays, -search.cv_results_[f"mean_{key}_score"], "o-", label=label)
    axes.set(title="5-fold cross-validation", xlabel="weight decay", ylabel="mean squared error")
    chosen, plain = search.best_estimator_, clone(network).fit(*train)
    errors = [mean_squared_error(test[1], model.predict(test[0])) for model in (chosen, plain)]
    print(f"Cross-validation picks a weight decay of {chosen.weight_decay:.2g}.")
    print(f"  test error {errors[0]:.3f} with it, {errors[1]:.3f} with none")
    return chosen


def split_error(models: dict, train: Data, test: Data, rounds: int, axes: Axes) -> None:
    """Bootstrap samples stand in for new training sets. Real data cannot part bias from noise."""
    print(f"Test error over {rounds} bootstrap samples = bias^2 and noise + variance:")
    parts = []
    for name, model in models.items():
        fits = [
            clone(model).set_params(random_state=seed).fit(*resample(*train, random_state=seed))
            for seed in trange(rounds, desc=name, leave=False)
        ]
        guesses = np.stack([fit.predict(test[0]) for fit in fits])
        variance = guesses.var(0, ddof=1).mean()
        total = ((guesses - test[1]) ** 2).mean()
        print(f"  {name:22}{total:.3f} = {total - variance:.3f} + {variance:.3f}")
        parts.append((total - variance, variance))
    biases, variances = np.transpose(parts)
    axes.bar(list(models), biases, label="bias$^2$ and noise")
    axes.bar(list(models), variances, bottom=biases, label="variance")
    axes.set(title="Bootstrap and bagging")
    axes.tick_params("x", labelrotation=15)


def boost(network: Network, train: Data, test: Data, rounds: int, axes: Axes) -> None:
    weak = clone(network).set_params(width=2)
    booster = AdaBoostRegressor(weak, n_estimators=rounds, learning_rate=0.5, random_state=0)
    booster.fit(*train)
    print(f"Boosting {len(booster.estimators_)} networks of two hidden units:")
    for label, (x, y) in (("training", train), ("test", test)):
        errors = [mean_squared_error(y, guess) for guess in booster.staged_predict(x)]
        axes.plot(range(1, len(errors) + 1), errors, label=label)
        print(f"  {label} error {errors[0]:.3f} with one, {errors[-1]:.3f} with all")
    axes.set(title="Boosting", xlabel="networks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="take a few steps, as a check")
    parser.add_argument("--plot", default="model_selection.png", help="where to save the plot")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # more only slow down a network this small
    network, count = (Network(steps=5), 2) if arguments.short else (Network(), 10)
    train, test = standardized_split()
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = figure.subplots(1, 3)
    chosen = choose_decay(network, train, test, panels[0])
    models = {"no decay": network, "chosen decay": chosen}
    models |= {f"{k}, bagged": BaggingRegressor(model, count) for k, model in models.items()}
    split_error(models, train, test, count, panels[1])
    boost(network, train, test, 3 * count, panels[2])
    for axes in panels:
        axes.legend()
    figure.savefig(arguments.plot)
    print(f"Saved {arguments.plot}")


if __name__ == "__main__":
    main()
