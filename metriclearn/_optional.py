"""This module imports the optional dependencies."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


def is_instance(value: Any, module: str, name: str) -> bool:
    """Test for a class of an optional module, without importing it."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def require(module: str, extra: str) -> ModuleType:
    """Import a module, or raise an error that names the extra which installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name}, which comes with metriclearn[{extra}]. "
            f'In a clone of metriclearn, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
