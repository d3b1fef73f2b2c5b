"""A wheel, an sdist and a git URL each install, and run outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHIPPED = ["csrc", "fusedopt", "LICENSE", "README.md", "pyproject.toml", "setup.py"]
pytestmark = pytest.mark.cpu_only


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def modules_of(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.glob("fusedopt/**/*.py")}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What pip can be given, made from a copy so that no build touches the checkout."""
    copy = tmp_path_factory.mktemp("project")
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=copy)
    (wheel,), (sdist,) = copy.glob("dist/*.whl"), copy.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{copy.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_package_is_whole_and_checks_itself(sources, kind, tmp_path):
    site = tmp_path / "site"
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, sources[kind])
    wanted = {path.name for path in ROOT.glob("csrc/*/*")}
    assert {path.name for path in site.glob("fusedopt/csrc/*/*")} == wanted
    assert (site / "fusedopt/py.typed").exists()
    assert modules_of(site) == modules_of(ROOT)
    if kind == "wheel":  # the others have the same files
        script = "import fusedopt.__main__ as m; print(m.__file__); raise SystemExit(m.main())"
        plain = {"PYTHONPATH": str(site), "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
        output = run(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | plain)
        assert output.startswith(str(site)) and "ok, on compiled CPU loops" in output
        assert re.search(r"AdamW step .* us.*\n\nPASSED .* No GPU kernel was checked.\n$", output)
