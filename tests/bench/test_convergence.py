"""A short form of bench/convergence.py."""

import functools

import pytest

from bench import convergence

STEPS = 120
MODES = [
    mode for mode in convergence.MODES if mode != convergence.REFERENCE and "nearest" not in mode
]


@functools.cache
def reference_losses():
    return [convergence.train(convergence.REFERENCE, seed, STEPS)[-1] for seed in range(4)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.cpu_only
def test_a_storage_mode_changes_the_loss_less_than_a_seed_does(mode):
    losses = reference_losses()
    assert max(losses) < 3  # guessing gives 4.85
    assert abs(convergence.train(mode, 0, STEPS)[-1] - losses[0]) < (max(losses) - min(losses)) / 2
