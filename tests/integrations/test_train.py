"""examples/train.py: its GPU path, its verdict, its memory figures and its errors."""

import re
from unittest import mock

import pytest
import torch

import fusedopt
from examples import train
from fusedopt.nn.core.operator import Operator
from tests.integrations.hub import fetch

# Every batch comes from this one line, so that a few steps lower the loss by much.
TEXT = "The harbour froze early that winter, and the boats stayed in."


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The example's output for these arguments. It fails if the curves do not agree."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "line.txt").write_text(TEXT)

    def run(arguments):
        monkeypatch.setattr("sys.argv", f"train --text line.txt --batch-size 2 {arguments}".split())
        train.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def only_kernels(monkeypatch):
    """Fails a test in which a layer or a step leaves GPU tensors to PyTorch's operators."""
    call, step = Operator.__call__, fusedopt.AdamW.step

    def layer(self, options, first, *others):
        with mock.patch.object(self, "reference", wraps=self.reference) as reference:
            outputs = call(self, options, first, *others)
        assert not (first.is_cuda and reference.called), self.name
        return outputs

    def checked_step(self):
        step(self)
        assert {entry.backend for entry in self.explain()} == {"cuda"}

    monkeypatch.setattr(Operator, "__call__", layer)
    monkeypatch.setattr(fusedopt.AdamW, "step", checked_step)


def assert_same_fall(output, least):
    losses = [[float(x) for x in row] for row in re.findall(r"\nloss.* (\S+) +(\S+)", output)]
    theirs, ours = zip(*losses, strict=True)
    assert theirs[0] - theirs[-1] > least
    assert ours == pytest.approx(theirs, abs=(theirs[0] - theirs[-1]) / 50)
    assert "curves agree" in output


@pytest.mark.gpu
def test_the_default_model_trains_on_the_kernels(run, launched, only_kernels):
    output = run("--steps 3 --length 60")
    assert_same_fall(output, 0.5)
    a_step = {"row_norm": 1, "dropout_add_row_norm": 8, "rotary": 4, "activation": 4}
    assert launched == {name: 3 * calls for name, calls in (a_step | {"cross_entropy": 1}).items()}
    simulated = torch.cuda.get_device_name().startswith("Simulated")
    assert ("not timed" in output, " ms" in output) == (simulated, not simulated)


@pytest.mark.gpu
def test_distilgpt2_trains_on_the_kernels(run, launched, only_kernels, monkeypatch):
    # In fp32, as on a T4: over so few tokens, bf16's noise could hide a wrong step.
    monkeypatch.setattr(train, "uses_bf16", lambda device: False)
    output = run(f"--model {fetch('distilgpt2')} --steps 2 --length 13")
    assert_same_fall(output, 0.5)
    assert launched == {
        "row_norm": 2,
        "dropout_add_row_norm": 24,
        "activation": 12,
        "cross_entropy": 2,
    }


@pytest.mark.cpu_only
def test_every_optimizer_follows_its_plain_counterpart(run, monkeypatch):
    assert train.OPTIMIZERS.keys() == set(fusedopt.optim.__all__) - {"Optimizer"}
    monkeypatch.setattr(train, "measure", train.train)  # the profiler is slow
    with fusedopt.use_backend("torch"):
        names = " ".join(train.OPTIMIZERS).lower()
        output = run(f"--optimizer {names} --steps 3 --length 16 --device cpu")
    assert output.count("curves agree") == len(train.OPTIMIZERS)


def test_a_wrong_learning_rate_parts_the_curves(run, monkeypatch, capsys, tmp_path):
    right = fusedopt.AdamW
    monkeypatch.setattr(fusedopt, "AdamW", lambda p, lr, **rest: right(p, 0.8 * lr, **rest))
    with pytest.raises(SystemExit, match="1"):
        run("--steps 3 --length 60 --device cpu")
    assert "DO NOT AGREE" in capsys.readouterr().out and (tmp_path / "train.png").exists()


def test_each_run_has_its_own_peak_memory(device):
    model, tokens = train.load(None, TEXT)
    for where in {device, torch.device("cpu")}:
        large, small = (tokens[:60].repeat(2, rows, 1).to(where) for rows in (16, 1))
        first, second = (
            train.measure(model, b, 1e-3, False, "AdamW").peak_bytes for b in (large, small)
        )
        held = 16 * model.num_parameters()  # weights, gradients and two moments
        assert held <= second < first - held / 2
        assert where.type == "cuda" or second < 1.25 * held  # a GPU also has cuBLAS's workspace


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps 1", "at least 2"),
        ("--optimizer adamax", "invalid choice: 'adamax'"),
        ("--lr 0", "--lr must be above 0"),
        ("--batch-size 0", "at least 1"),
        ("--text missing.txt", "cannot read missing.txt"),
        ("--text binary", "cannot read binary as UTF-8"),
        ("--length 100", "the text has only 61 tokens"),
        ("--length 9999", "the model takes at most"),
        ("--model .", "cannot load '.' as a causal language model"),
        ("--plot missing/plot.png", "a folder that exists"),
    ],
)
def test_bad_input_is_explained(arguments, message, run, capsys, tmp_path):
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    with pytest.raises(SystemExit, match="2"):
        run(arguments)
    assert message in capsys.readouterr().err
