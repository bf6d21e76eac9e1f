"""Libraries that only some features need."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports `module`, or says which of jaxreplay's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}, but {error.name} is not installed. It comes with jaxreplay's "
            f'extra "{extra}": install jaxreplay again with that after its path, as in '
            f'pip install ".[{extra}]".',
            name=error.name,
        ) from error
