"""Coordinate architecture search for left-to-right language models.

The functions are those of `cas.library`. They are imported on first use, because every module
imports this package, and a worker needs none of them. Editors read `__init__.pyi` instead.
"""

from importlib import import_module
from typing import Any

from cas.errors import CasError, InputError

__all__ = ["CasError", "InputError"]
__all__ += ["compare", "evaluate", "export", "load", "resume", "search", "status", "texts", "train"]


def __getattr__(name: str) -> Any:
    if name == "speech":
        return import_module("cas.speech")
    if name not in __all__:
        raise AttributeError(f"module 'cas' has no attribute {name!r}")
    return getattr(import_module("cas.library"), name)


def __dir__() -> list[str]:
    return __all__
