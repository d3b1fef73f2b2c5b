"""Every example runs in its short mode, on a CPU unless a GPU is its subject."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
# Each example's arguments, and a pattern that its output must match.
EXAMPLES = {
    "train": (
        ["--steps", "4", "--batch-size", "2", "--length", "16", "--device", "cpu"],
        r"on the CPU\n.*\n(loss.*\n){4}median step( +[\d.]+ ms){2}\npeak.* MiB\n.* curves agree",
    ),
    "compare_optimizers": (["--short", "--all"], r"(\w+ +mean squared error 0\.\d+\n){8}"),
    "regularization": (["--short"], r"L1 .* [1-9]\d*\n(.*\n){17}reconstruction +\d"),
    "model_selection": (["--short"], r"picks a weight decay(.*\n)+.*test error \d"),
    "custom_optimizer": ([], r"step 300: loss 0\.0"),
    "cuda_graph": (["--short"], r"dropout \+ add \+ layer_norm(.*\n)+.*Loss: \d\.\d+ -> 0\."),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.cpu_only] * (n != "cuda_graph")) for n in EXAMPLES]
)
def test_example(name, tmp_path, monkeypatch, capsys):
    arguments, pattern = EXAMPLES[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [name, *arguments])
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda check_available=False: None
    )
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(pattern, output) and "nan" not in output, output
    assert ("Saved" in output) == (tmp_path / f"{name}.png").exists()


@pytest.mark.cpu_only
def test_the_distributed_example_resumes_on_fewer_ranks(tmp_path):
    outputs = []
    for ranks in ("2", "1"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
        loopback = ["--master-addr", "127.0.0.1", "--master-port", port]
        command = [*launcher, *loopback, ROOT / "examples/distributed.py", "--short"]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        environment["CUDA_VISIBLE_DEVICES"] = ""
        outputs.append(subprocess.check_output(command, cwd=tmp_path, env=environment, text=True))
    losses = dict(re.findall(r"step (\d+): loss ([\d.]+)", "".join(outputs)))
    assert list(losses) == ["0", "10", "20", "30"]
    assert list(losses.values()) == sorted(losses.values(), reverse=True)


def test_no_example_is_left_out():
    assert {path.stem for path in ROOT.glob("examples/*.py")} == {*EXAMPLES, "distributed"}
