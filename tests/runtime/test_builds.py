"""Whatever is wrong with the compiler or the cache, the optimizer works and warns at most once."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fusedopt
from fusedopt.engine.backends import cpu as cpu_backend
from fusedopt.engine.backends import cuda as cuda_backend
from fusedopt.engine.backends.triton import backend as triton_backend
from fusedopt.runtime import build, cache, fallback, progress

ROOT = Path(__file__).parents[2]
# bf16 on a CPU compiles its loops, through the builder and the cache that the GPU's code uses.
STEP = """
import torch, fusedopt
weight = torch.ones(100, dtype=torch.bfloat16)
weight.grad = torch.ones_like(weight)
optimizer = fusedopt.SGD([weight], lr=0.5)
optimizer.step()
assert (weight == 0.5).all()
print(optimizer.explain()[0].backend)
"""
# The host modules take the same way as the loops, and many times as long to build.
LOOPS_ONLY = f"""
from fusedopt.runtime import build, cold_start
build.load, cold_start.ended = lambda name: None, ["walk"]{STEP}"""


def start(folder, script=LOOPS_ONLY, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | {"FUSEDOPT_CACHE_DIR": str(folder)} | environment,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def outcome(process):
    """The back end that stepped, and how many warnings there were."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip(), errors.count("Warning: fusedopt")


def test_import_compiles_nothing_and_needs_neither_triton_nor_cuda(tmp_path):
    script = "import sys; sys.modules['triton'] = sys.modules['cuda'] = None\n"
    script += STEP.replace("bfloat16", "float32")
    assert outcome(start(tmp_path, script)) == ("torch", 0)
    assert not list(tmp_path.iterdir())


def test_no_compiler(tmp_path):
    script = STEP + "assert fusedopt.runtime.build.load('walk') is None"
    assert outcome(start(tmp_path, script, CXX="no-such-compiler")) == ("torch", 1)


@pytest.mark.cpu_only
def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert outcome(start(tmp_path / "file" / "cache", STEP)) == ("cpp", 1)


@pytest.mark.cpu_only
def test_a_build_killed_halfway_and_then_a_damaged_cache(tmp_path):
    stalling = tmp_path / "c++"
    stalling.write_text(f"#!/bin/sh\necho half > module.so; touch {tmp_path}/started; sleep 5\n")
    stalling.chmod(0o755)
    victim = start(tmp_path / "cache", CXX=str(stalling), TMPDIR=str(tmp_path))
    while not (tmp_path / "started").exists() and victim.poll() is None:
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    assert outcome(start(tmp_path / "cache")) == ("cpp", 0)
    libraries = list(tmp_path.glob("cache/*/*.so"))
    for library in libraries:
        library.write_bytes(library.read_bytes()[:2000])
    assert libraries and outcome(start(tmp_path / "cache")) == ("cpp", 0)


@pytest.mark.cpu_only
def test_eight_processes_at_once(tmp_path):
    processes = [start(tmp_path) for _ in range(8)]
    assert list(map(outcome, processes)) == [("cpp", 0)] * 8


def test_the_cache_builds_once_for_each_key(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CACHE_DIR", str(tmp_path))
    first = cache.cached_file("x", 1, lambda: b"one")
    assert cache.cached_file("x", 1, pytest.fail) == first
    assert cache.cached_file("x", 2, lambda: b"two").read_bytes() == b"two"


@pytest.mark.parametrize(("setting", "works"), [("", True), (" ", True), ('"c++', False)])
def test_an_odd_compiler_setting(setting, works, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", setting)
    assert (build.why_no_cpu_library() is None) == works


@pytest.mark.parametrize(
    ("device", "broken", "wanted"),
    [
        ("cpu", [cpu_backend], "torch"),
        pytest.param("cuda", [cuda_backend], "triton", marks=pytest.mark.gpu),
        pytest.param("cuda", [cuda_backend, triton_backend], "torch", marks=pytest.mark.gpu),
    ],
    ids=["cpp", "cuda", "cuda and triton"],
)
def test_a_kernel_that_fails_to_build_moves_to_the_next_back_end(
    device, broken, wanted, monkeypatch
):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(fallback, "REASONS", {})
    for module in broken:
        monkeypatch.setattr(module, "program_kernel", fail)
    weight = torch.ones(100, dtype=torch.bfloat16, device=device)
    weight.grad, optimizer = torch.ones_like(weight), fusedopt.SGD([weight], lr=0.25)
    forced = fusedopt.use_backend("cpp" if device == "cpu" else "cuda")
    with forced, pytest.raises(RuntimeError, match="No space"):
        optimizer.step()
    with pytest.warns(UserWarning, match="more slowly.*No space") as caught:
        optimizer.step(), optimizer.step()
    assert len(caught) == len(broken) and (weight == 0.5).all()
    assert optimizer.explain()[0].backend == wanted and "failed" in str(optimizer.explain())


def test_a_failed_build_shows_the_compilers_words():
    with pytest.raises(build.BuildError, match="undeclared_name"):
        build.cpu_library("int x = undeclared_name;")


@pytest.mark.gpu
def test_triton_serves_threads_in_silence_and_needs_only_its_binaries(tmp_path):
    script = """
import concurrent.futures, gc, torch, fusedopt
def stepped(size):
    weight = torch.zeros(size, device="cuda")
    weight.grad, optimizer = torch.ones_like(weight), fusedopt.SGD([weight], lr=1.0)
    optimizer.step()
    return weight, optimizer
results = list(concurrent.futures.ThreadPoolExecutor(4).map(stepped, range(64, 68)))
gc.collect()
print([(optimizer.step(), weight.mean().item())[1] for weight, optimizer in results])
"""
    triton = {"TRITON_STORE_BINARY_ONLY": "1", "TRITON_CACHE_DIR": str(tmp_path)}
    process = start(cache.cache_dir(), script, FUSEDOPT_BACKEND="triton", **triton)
    output, errors = process.communicate()
    assert output == "[-2.0, -2.0, -2.0, -2.0]\n"
    assert all(line.startswith("fusedopt is ") for line in errors.splitlines())


def test_waits_are_reported_once_they_add_up(monkeypatch, caplog):
    monkeypatch.setattr(progress, "SHORTEST", 0.01)
    monkeypatch.setattr(progress, "_waited", 0.0)
    with progress.waiting_for("quick"):
        pass
    monkeypatch.setattr(progress, "_waited", progress.PATIENCE)
    with progress.waiting_for("compiling"):
        while not caplog.messages:
            time.sleep(0.01)
    assert [message.partition(".")[0] for message in caplog.messages] == ["fusedopt is compiling"]
