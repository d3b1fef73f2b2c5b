"""The manual's code runs, its links lead somewhere, and the public names are documented."""

import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fusedopt
from fusedopt.fusion.report import Report
from fusedopt.optim.features.in_backward import StepInBackward

ROOT = Path(__file__).parents[1]
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", *MANUAL]
# Trainer and process groups leave global state behind, so these run in processes of their own.
SCRIPTS = HUGGING_FACE, MULTI_GPU = [
    ROOT / f"docs/guides/{n}.md" for n in ("hugging-face", "multi-gpu")
]
MODULES = fusedopt, fusedopt.optim, fusedopt.ops, fusedopt.nn, fusedopt.nn.functional


def code_of(page):
    """A page's `python` blocks. A `py` block is a fragment that cannot run alone."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_of(page) and page not in SCRIPTS],
    ids=lambda p: p.name,
)
def test_the_code_on_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), scope)
    assert any("fusedopt" in block for block in code_of(page))


def run_on_the_cpu(page, folder, *arguments):
    (folder / "train.py").write_text("\n".join(code_of(page)))
    settings = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, *arguments], cwd=folder, env=settings, check=True, timeout=300)


@pytest.mark.cpu_only
def test_the_hugging_face_guide_trains_and_saves(tmp_path):
    run_on_the_cpu(HUGGING_FACE, tmp_path, "train.py")
    assert (tmp_path / "trained/model.safetensors").exists()


@pytest.mark.cpu_only
def test_the_multi_gpu_guide_runs_on_two_ranks(tmp_path):
    (arguments,) = re.findall(r"^torchrun (.*)", MULTI_GPU.read_text(), re.MULTILINE)
    run_on_the_cpu(MULTI_GPU, tmp_path, "-m", "torch.distributed.run", *arguments.split())
    assert len(list(tmp_path.glob("checkpoint/*.distcp"))) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page_and_the_command_that_ci_runs():
    readme = README.read_text()
    assert all(f"({page.relative_to(ROOT).as_posix()})" in readme for page in MANUAL)
    (command,) = re.findall(r"^python -m pytest.*", readme, re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def public_members(owner):
    """Our functions, classes and properties in a module or a class, also inherited ones."""
    for name, member in inspect.getmembers(owner):
        member = member.fget if isinstance(member, property) else member
        is_ours = callable(member) and str(getattr(member, "__module__", "")).startswith("fusedopt")
        if is_ours and not name.startswith("_"):
            yield getattr(member, "__func__", member)


MADE_BY_FUSEDOPT = fusedopt.ops.Value, Report, StepInBackward  # no user calls their constructors
EXPORTED = [each for module in MODULES for each in public_members(module)]
NAMES = dict.fromkeys([*EXPORTED, *MADE_BY_FUSEDOPT])
METHODS = dict.fromkeys(m for cls in filter(inspect.isclass, NAMES) for m in public_members(cls))
PUBLIC = [*NAMES, *METHODS]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "public", [p for p in PUBLIC if ">>>" in (p.__doc__ or "")], ids=lambda p: p.__qualname__
)
def test_a_docstrings_example_runs(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(public.__doc__, scope, public.__name__, None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    outcome = doctest.DocTestRunner(verbose=False, optionflags=flags).run(example)
    assert outcome.attempted and not outcome.failed


def arguments_of(public):
    """A class that keeps a constructor from elsewhere, such as an exception, adds none."""
    function = public.__init__ if inspect.isclass(public) else public
    if public in MADE_BY_FUSEDOPT or not inspect.isfunction(function):
        return []
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


@pytest.mark.cpu_only
@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__qualname__)
def test_a_public_name_has_a_docstring_that_names_each_argument(public):
    assert public.__doc__
    missing = [
        name for name in arguments_of(public) if not re.search(rf"\b{name}\b", public.__doc__)
    ]
    assert not missing
