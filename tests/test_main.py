"""`python -m fusedopt`."""

import pytest
import torch

import fusedopt
from fusedopt import __main__ as command
from fusedopt.optim.rule import Rule
from fusedopt.runtime import backend


@pytest.fixture(autouse=True)
def no_arguments_and_little_to_time(monkeypatch):
    monkeypatch.setattr("sys.argv", ["fusedopt"])
    monkeypatch.setattr(command, "TIMED_SHAPES", [(8,)])


def test_every_usable_back_end_is_checked(capsys):
    assert command.main() == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output and "torch.optim" in output
    for name in backend.BACKENDS:
        verdict = "not usable" if backend.why_unusable(name) else "matches torch"
        assert f"{name:7} {verdict}" in output


def test_a_wrong_result_is_named_and_fails_the_command(capsys, monkeypatch):
    def almost(grad, *, lr):
        return lr * grad

    monkeypatch.setattr(fusedopt.SGD, "fused_rule", Rule(almost))
    monkeypatch.setattr(backend, "BACKENDS", ("torch",))
    assert command.main() == 1
    assert "MISMATCH" in (output := capsys.readouterr().out) and output.endswith(": SGD\n")


def test_build_names_each_module(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["fusedopt", "build"])
    assert command.main() == 0
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == [
        "replay",
        "walk",
    ]
