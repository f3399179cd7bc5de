"""A pinned base's folder and its manifest. This imports no torch, since every job names a base."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from cas.data.lexicon import Conventions
from cas.errors import InputError
from cas.files import checksum
from cas.pretrained.hub import read_json
from cas.values import check_format, from_json, to_json
from cas_spaces.architecture import Architecture

FORMAT = 4
"""From format 4, the blocks of a pruned base may differ in width."""
MANIFEST = "base.json"


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    revision: str | None
    pretrained: bool
    """If not, the weights are already under our own names."""
    config: dict[str, Any]
    vocabulary_size: int
    conventions: Conventions
    sizes: dict[str, int]
    """Every other file in the folder, with its length in bytes."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Of the same files. Format 1 has none."""
    earlier: Architecture | None = None
    """If given, the folder is an export of a model with this architecture."""
    is_cut: bool = False
    """Whether it was pruned from a base. If so, the weights are under our own names."""


@dataclass(frozen=True)
class Base:
    name: str
    folder: Path

    @cached_property
    def manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        data = read_json(path)
        check_format(data.get("format"), FORMAT, str(path))
        return from_json(Manifest, data, str(path))

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / "tokenizer.json"


def is_whole(folder: Path) -> bool:
    try:
        sizes = Base("", folder).manifest.sizes
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (InputError, OSError):
        return False


def write_manifest(
    folder: Path, config: dict[str, Any], size: int, conventions: Conventions, **facts: Any
) -> None:
    """Once every other file is in `folder`. `size` is the vocabulary's."""
    files = sorted(folder.iterdir())
    facts["sizes"] = {file.name: file.stat().st_size for file in files}
    facts["checksums"] = {file.name: checksum(file) for file in files}
    manifest = Manifest(config=config, vocabulary_size=size, conventions=conventions, **facts)
    (folder / MANIFEST).write_text(json.dumps(to_json(manifest), indent=1))
