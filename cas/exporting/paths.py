"""Keeping the paths of the user's machine out of an export, which is made to be shared."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from cas.model.model import ModelSpec

_FOLDERS = re.compile(r"(?<![\w:/.])/(?:[^/\s]+/)+")


def spec_without_paths(spec: ModelSpec) -> ModelSpec:
    """A local base goes by its folder's name. Its own configuration may hold paths too."""
    config = json.loads(json.dumps(spec.config), object_hook=_config_without_paths)
    architecture = replace(spec.architecture, base=_last_part(spec.architecture.base))
    return replace(spec, config=config, architecture=architecture)


def text_without_paths(text: str) -> str:
    """For a warning, which may quote an error."""
    return _FOLDERS.sub("", text)


def _config_without_paths(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _last_part(value) if isinstance(value, str) else value
        for key, value in config.items()
        if not key.endswith("name_or_path")
    }


def _last_part(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name
