"""Sphinx's settings for the manual. `make docs` builds it."""

import os
import re
from typing import Any

import kfac_tags

os.environ["KERAS_BACKEND"] = "jax"

project, release = "kfac_tags", kfac_tags.__version__
html_theme, html_show_copyright = "furo", False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order, autodoc_typehints = "bysource", "none"
napoleon_use_ivar, napoleon_use_param = True, False

# A docstring sets a formula off by an empty line and an indent, as Markdown does.
_FORMULA = re.compile(r"^(\S.*)\n\n(?=    )", re.MULTILINE)
_SHAPE = re.compile(r"(?<!`)\[[^\[\]`\n]*\*[a-z]+[^\[\]`\n]*\]")  # such as [*rows, in]
_PLURAL = re.compile(r"(`[^`\s]+`)(?=s\b|'s\b)")


def _as_restructured_text(*event: Any) -> None:
    lines = event[-1]
    text = _FORMULA.sub(r"\1\n\n.. code-block:: text\n\n", "\n".join(lines))
    prose, examples, code = text.partition("\nExamples:")
    text = _SHAPE.sub(r"`\g<0>`", prose) + examples + code
    lines[:] = _PLURAL.sub(r"\1\\ ", text).split("\n")


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", _as_restructured_text, priority=400)
