"""What users' tools see of the library: its types, its names and its docstrings."""

import importlib
import inspect
import json
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

import jaxreplay

PROGRAMS = pathlib.Path(__file__).parent / "programs"
MODULES = ["", ".adapters", ".datasets", ".goals", ".gymnasium", ".plots"]

MYPY_CONFIG = """
[mypy]
strict = True
# Faults inside the library are for the project's own run of mypy.
follow_imports = silent
[mypy-gymnasium.*]
# mypy 2.5 never finishes checking Gymnasium 1.4.
follow_imports = skip
"""
PYRIGHT_CONFIG = {
    "typeCheckingMode": "strict",
    # Much of JAX and Gymnasium is unannotated.
    "reportUnknownMemberType": False,
    "reportUnknownArgumentType": False,
    "reportUnknownVariableType": False,
}


def run(folder, *command):
    result = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True, timeout=600
    )
    assert result.returncode in (0, 1), result.stdout + result.stderr
    return result.stdout


def mypy_errors(folder):
    pytest.importorskip("mypy")
    (folder / "mypy.ini").write_text(MYPY_CONFIG)
    found = re.findall(r"^(.+?):(\d+): error: (.*)", run(folder, "mypy", "."), re.MULTILINE)
    return {(name, int(line)): message for name, line, message in found}


def pyright_errors(folder):
    pytest.importorskip("basedpyright")
    (folder / "pyrightconfig.json").write_text(json.dumps(PYRIGHT_CONFIG))
    report = run(folder, "basedpyright", "--outputjson", "--pythonpath", sys.executable)
    return {
        (pathlib.Path(error["file"]).name, error["range"]["start"]["line"] + 1): error["message"]
        for error in json.loads(report)["generalDiagnostics"]
        if error["severity"] == "error"
    }


@pytest.mark.slow
@pytest.mark.parametrize("errors_in", [mypy_errors, pyright_errors], ids=["mypy", "pyright"])
def test_a_checker_rejects_exactly_the_wrong_lines(errors_in, tmp_path):
    wrong = {
        (program.name, number): line
        for program in PROGRAMS.glob("*.py")
        for number, line in enumerate(program.read_text("utf-8").splitlines(), 1)
        if line.endswith("# wrong")
    }
    errors = errors_in(shutil.copytree(PROGRAMS, tmp_path / "programs"))
    assert {place: error for place, error in errors.items() if place not in wrong} == {}
    assert [line for place, line in wrong.items() if place not in errors] == []


def test_dir_shows_only_public_names():
    # Importing a submodule makes it an attribute of the package.
    submodules = {"adapters", "examples", "gymnasium", "plots"}
    shown = {name for name in dir(jaxreplay) if not name.startswith("_")}
    assert shown - submodules == set(jaxreplay.__all__)


def public_objects():
    for suffix in MODULES:
        module = importlib.import_module("jaxreplay" + suffix)
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def test_every_public_name_has_an_example():
    assert [name for name, value in public_objects() if ">>> " not in (value.__doc__ or "")] == []


def test_every_public_function_describes_its_arguments():
    missing = []
    for name, value in public_objects():
        if inspect.isfunction(value):
            entries = re.findall(r"^    ([\w*, ]+):", inspect.getdoc(value), re.MULTILINE)
            described = re.findall(r"\w+", " ".join(entries))
            arguments = inspect.signature(value).parameters
            missing += [
                f"{name}({argument})" for argument in arguments if argument not in described
            ]
    assert missing == []
