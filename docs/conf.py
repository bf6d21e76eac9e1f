"""Builds the pages, and the reference from the docstrings: `sphinx-build -W docs build/docs`."""

import inspect
import re
from typing import Any

import jaxreplay
from jaxreplay.gymnasium import Recorder

project, version = "jaxreplay", jaxreplay.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"

# The pages link to headings as GitHub names them.
myst_heading_anchors = 4
# A name in backticks links to its entry, if it has one.
default_role = "py:obj"
autodoc_default_options = {"members": True, "show-inheritance": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
# Written out, aliases such as `Scalar` and the overloads of `sample` would bury the arguments.
autodoc_typehints = "none"
# Listed as arguments are, several attributes can share one description.
napoleon_custom_sections = [("Attributes", "params_style")]

# Only the library makes these, so their constructors are no part of the API.
RESULTS = (
    jaxreplay.Batch,
    jaxreplay.Finding,
    jaxreplay.Goals,
    jaxreplay.NewSteps,
    jaxreplay.Reader,
    jaxreplay.State,
    jaxreplay.Timesteps,
)
# Properties of `Starts` and `Priority` that only the library reads.
INTERNAL = {"come_later", "need_episodes", "prioritized_starts", "starts"}


def skip_internal(app: Any, what: str, name: str, *_: Any) -> bool | None:
    return True if name in INTERNAL else None


def public_constructor(app: Any, what: str, name: str, value: Any, *_: Any) -> Any:
    if value is Recorder:  # Its `__new__` only picks a subclass, and would hide the arguments.
        _self, *arguments = inspect.signature(Recorder.__init__).parameters.values()
        return str(inspect.Signature([a.replace(annotation=a.empty) for a in arguments])), None
    return ("", None) if what == "class" and issubclass(value, RESULTS) else None


def public_bases(app: Any, name: str, value: Any, options: Any, bases: list[Any]) -> None:
    """Names each base as users import it, and leaves out the private ones."""
    public = [
        f":py:class:`{module.__name__}.{base.__name__}`"
        for base in value.__bases__
        for module in (jaxreplay, jaxreplay.goals)
        if base.__name__ in module.__all__
    ]
    bases[:] = public or [base for base in value.__bases__ if issubclass(base, Warning)] or [object]


def escape(app: Any, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """Escapes what reads well in `help` but is malformed reStructuredText."""
    for number, line in enumerate(lines):
        # A letter right after a closing backtick, as in a plural.
        line = re.sub(r"(?<![\w:])(`[\w.]+`)(?=\w)", r"\1\\ ", line)
        # The stars of an argument that shares its description with others.
        lines[number] = re.sub(r"^:param \*\*", r":param \\*\\*", line)


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", skip_internal)
    app.connect("autodoc-process-signature", public_constructor)
    app.connect("autodoc-process-bases", public_bases)
    app.connect("autodoc-process-docstring", escape)
