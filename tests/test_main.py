"""`python -m fusedopt` passes here, and each of its checks fails on a planted fault."""

import logging
import re
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt import __main__ as command
from fusedopt.nn.core.operator import Operator
from fusedopt.optim.base import FusedOptimizer
from fusedopt.runtime import backend, build, fallback
from fusedopt.runtime.replay import execute
from fusedopt.selfcheck import layers, machine, optimizers, run, training

GRAPH = "a training step in a CUDA graph"
ON_LAYERS = [*layers.CHECKS, "fuse", GRAPH]


@pytest.fixture
def report(monkeypatch, capsys):
    """The exit code and the output of the command, with only the named checks if any are."""
    every = run.checks_for

    def report(*names):
        def chosen(device):
            return {name: check for name, check in every(device).items() if name in names}

        monkeypatch.setattr(run, "checks_for", chosen if names else every)
        return command.main(), capsys.readouterr().out

    monkeypatch.setattr("sys.argv", ["fusedopt"])
    monkeypatch.setattr(machine, "TIMED_SHAPES", [(8,)])
    monkeypatch.setattr(fallback, "REASONS", {})
    return report


def assert_fails(report, name, message):
    code, output = report(name)
    assert code == 1 and re.search(f"{re.escape(name)} +FAILED: .*{message}", output), output
    assert output.splitlines()[-1].startswith(f"FAILED 1 of 1 checks: {name} on ")


def change_layers(monkeypatch, change):
    """Apply `change` to the first output of every fused operator."""
    call = Operator.__call__

    def changed(self, *arguments):
        outputs = call(self, *arguments)
        return *map(change, outputs[:1]), *outputs[1:]

    monkeypatch.setattr(Operator, "__call__", changed)


def change_optimizers(monkeypatch, change):
    """Apply `change` to each new optimizer."""
    initialize = FusedOptimizer.__init__

    def changed(self, *arguments, **keywords):
        initialize(self, *arguments, **keywords)
        change(self)

    monkeypatch.setattr(FusedOptimizer, "__init__", changed)


@pytest.mark.gpu
@pytest.mark.every_card
def test_every_check_passes_on_the_kernels(report):
    code, output = report()
    assert code == 0 and "fallback" not in output, output
    assert output.count("ok, on CUDA kernels") >= len(optimizers.CHECKS)
    assert output.count("ok, on Triton kernels") > len(ON_LAYERS)
    if torch.cuda.get_device_name().startswith("Simulated"):
        assert output.endswith("which is no GPU.\n") and " us" not in output
    else:
        assert "The kernels agree with torch on" in output.splitlines()[-1] and " us" in output


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*optimizers.CHECKS, "AdamW on the triton back end", GRAPH])
def test_a_wrong_learning_rate_fails(name, report, monkeypatch):
    def mistune(optimizer):
        optimizer.param_groups[0]["lr"] *= 0.8

    change_optimizers(monkeypatch, mistune)
    assert_fails(report, name, "(is off by|of the weights moved)")


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("gradient clipping", lambda o: setattr(o, "max_grad_norm", 1.1), "is off by"),
        (
            "bf16 weights, small updates",
            lambda o: o.param_groups[0].update(rounding="nearest"),
            "0.0% of the weights moved",
        ),
        ("SGD", lambda o: o.param_groups[0].update(weight_decay=0.49), "is off by"),
        ("SGD", lambda o: o.param_groups[0]["params"][1].data.fill_(torch.nan), "is off by nan"),
    ],
)
def test_a_fault_in_an_option_fails(name, fault, message, report, monkeypatch):
    change_optimizers(monkeypatch, fault)
    assert_fails(report, name, message)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in ON_LAYERS if name != GRAPH])
def test_a_wrong_output_fails(name, report, monkeypatch):
    change_layers(monkeypatch, lambda output: output + 0.05 * output.detach())
    assert_fails(report, name, "(is off by|were dropped)")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in ON_LAYERS if not name.startswith("linear")])
def test_a_wrong_gradient_fails(name, report, monkeypatch):
    change_layers(monkeypatch, lambda output: output + 0.1 * (output - output.detach()))
    assert_fails(report, name, "is off by")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_LAYERS)
def test_a_kernel_that_does_not_run_fails(name, report, monkeypatch):
    monkeypatch.setattr(execute, "layout_key", lambda inputs: None)  # as for no plain call
    assert_fails(report, name, "PyTorch ran in place of the kernels")


@pytest.mark.gpu
def test_a_shortcut_around_the_kernels_fails(report, monkeypatch):
    monkeypatch.setattr(fusedopt.nn.functional, "rms_norm", torch.nn.functional.rms_norm)
    assert_fails(report, "RMSNorm", "in place of the kernels of row_norm")
    monkeypatch.setattr(backend, "optimizer_backend_for", lambda *_: "torch")
    assert_fails(report, "SGD", "the cuda back end did not run")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "message"), [("dropout", "were dropped"), (GRAPH, "same mask")])
def test_a_mask_that_repeats_fails(name, message, report, monkeypatch, device):
    dropout, fixed = fusedopt.nn.functional.dropout, torch.rand(layers.MATRIX) > layers.DROP
    fixed = fixed.to(device)
    repeating = mock.Mock(side_effect=lambda x, p: 0 * dropout(x, p) + fixed)
    monkeypatch.setattr(fusedopt.nn.functional, "dropout", repeating)
    assert_fails(report, name, message)


def test_a_model_that_is_not_fused_fails(report, monkeypatch):
    monkeypatch.setattr(training, "Block", torch.nn.Identity)
    assert_fails(report, "fuse", "left as it was")


def test_an_exception_fails_one_check_and_the_rest_still_run(report, monkeypatch):
    monkeypatch.setattr(fusedopt, "SGD", mock.Mock(side_effect=OSError("the disk is full")))
    code, output = report("SGD", "AdamW")
    assert code == 1 and re.search(r"SGD +FAILED: OSError: the disk is full\n.*AdamW +ok", output)
    assert output.splitlines()[-1].startswith("FAILED 1 of 2 checks: SGD on")


def test_an_unknown_back_end_is_the_verdict(report, monkeypatch):
    monkeypatch.setattr(backend, "_forced", "cudnn")
    code, output = report()
    assert code == 1 and re.search("FAILED: nothing was checked.*'cudnn'.*\n$", output)


@pytest.mark.gpu
def test_each_model_of_gpu_is_checked_once(report, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Simulated card")
    assert "PASSED all 1 checks" in report("SGD")[1]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"Simulated {min(index, 1)}")
    code, output = report("SGD", "fuse", GRAPH)
    assert code == 0 and "cuda:1: Simulated 1" in output and "PASSED all 6 checks" in output


@pytest.mark.gpu
def test_a_forced_fallback_checks_no_gpu_kernel(report):
    with fusedopt.use_backend("torch"):
        code, output = report("SGD", "SwiGLU", "AdamW on the triton back end", GRAPH)
    assert code == 0 and output.count("ok, on PyTorch's operators") == 3
    assert output.endswith("No GPU kernel was checked. A slower fallback is in use.\n")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("missing", "line"),
    [
        ("cuda", "optimizers run on the triton back end: it is missing"),
        ("triton", "layers run on PyTorch's operators: it is missing"),
    ],
)
def test_a_missing_compiler_is_named(missing, line, report, monkeypatch):
    monkeypatch.setattr(backend, "why_unusable", {missing: "it is missing"}.get)
    code, output = report("gradient clipping")
    assert code == 0 and line in output and output.endswith("A slower fallback is in use.\n")


@pytest.mark.gpu
def test_slower_launches_are_named(device, monkeypatch):
    monkeypatch.setattr(execute, "await_replayer", lambda: None)
    monkeypatch.setattr(build, "host_module", mock.Mock(side_effect=build.BuildError))
    monkeypatch.setattr(fallback, "REASONS", {"a private name": "it has gone"})
    replay, walk, other = machine.fallbacks(device)
    assert "launched from Python: csrc/host/replay.cpp did not build" in replay
    assert "csrc/host/walk.cpp did not build" in walk and "a private name: it has gone" in other


def test_build_names_each_module(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["fusedopt", "build"])
    assert command.main() == 0
    names = [line.split(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert names == ["replay", "walk"]


@pytest.mark.cpu_only
def test_a_slow_build_does_not_split_a_checks_line(report, monkeypatch, caplog):
    def slow(device):
        logging.getLogger("fusedopt").warning("fusedopt is compiling")
        return "torch"

    monkeypatch.setitem(optimizers.CHECKS, "SGD", slow)
    assert report("SGD")[0] == 0 and not caplog.records
    slow(None)
    assert caplog.records
