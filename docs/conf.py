"""Sphinx's settings for the manual's site, which `make site` builds."""

from importlib.metadata import version as installed

from sphinx.application import Sphinx
from sphinx.ext.napoleon import Config, GoogleDocstring

project = "fastlin"
copyright = "the fastlin authors"
release = installed("fastlin")

extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = f"fastlin {release}"

# A link to a heading is written as it is on GitHub, and one that leads nowhere is a warning.
myst_heading_anchors = 4
# Otherwise `--small` in a docstring would get a dash, and "all" curly quotes.
smartquotes = False

# Docstrings put code between single backticks.
default_role = "code"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"

_SECTIONS = Config(napoleon_use_ivar=True, napoleon_use_rtype=False)
_SECTIONS.strip_signature_backslash = True  # keeps the last character of names such as `trace_`


def _read_sections(
    app: Sphinx, what: str, name: str, value: object, options: object, lines: list[str]
) -> None:
    """Turn a docstring's "Args:" and other sections into fields.

    Napoleon's own hook would also take a property's words before a colon for its type.
    """
    if what not in ("property", "attribute"):
        lines[:] = GoogleDocstring(lines, _SECTIONS, what=what).lines()


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", _read_sections)
