"""The site's settings. Build it with `python -m sphinx -W docs site`."""

import re
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

import fusedopt

project = "fusedopt"
release = fusedopt.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4

autodoc_default_options = {"members": True, "imported-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"

DOCS = Path(__file__).resolve().parent


def offer_outside_files(app: Sphinx, page: str, source: list[str]) -> None:
    """A link to a file outside docs/ has no page to lead to, so the site carries a copy."""

    def link(match: re.Match[str]) -> str:
        target = ((DOCS / page).parent / match[1]).resolve()
        return match[0] if target.is_relative_to(DOCS) else f"](path:{match[1]})"

    source[0] = re.sub(r"\]\((\.\./[^)#]+)[^)]*\)", link, source[0])


def skip_torchs(app: Sphinx, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Leave out the methods that our classes inherit from torch's."""
    return (getattr(member, "__module__", None) or "").startswith("torch") or None


def setup(app: Sphinx) -> None:
    app.connect("source-read", offer_outside_files)
    app.connect("autodoc-skip-member", skip_torchs)
