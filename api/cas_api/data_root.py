"""Keeping what a remote request names inside one folder."""

# os.path answers False for a name that is too long or forbidden, where pathlib raises.
# ruff: noqa: PTH112, PTH113

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from cas.controller.planning.bases import AUTO
from cas.data.catalogue import NAMED
from cas.data.reading.formats import FORMATS
from cas.data.reading.source import format_suffix
from cas.data.sources import DataSpec
from cas.errors import InputError, about
from cas.files import home, visible_files
from cas.pretrained.hub import ALIASES, holds_model
from cas.schemas.base import Line
from cas.schemas.requests import NewStudy, StudyRequest
from cas.values import from_json
from cas_api import uploads
from cas_spaces.space import PRESETS

_MAX_PATHS = 64
_ALIAS_OR_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?(@\w[\w.-]{0,95})?", re.ASCII)


@dataclass(frozen=True, slots=True)
class DataRoot:
    """Links are followed before a path is judged, and no error tells what lies outside."""

    folder: Path | None
    """Resolved. With None, a request can name no file but an upload."""

    @classmethod
    def at(cls, folder: Path | None) -> "DataRoot":
        if folder is not None and not folder.expanduser().is_dir():
            raise InputError(f"--data-root must be a folder, and {folder} is not.")
        return cls(folder and folder.expanduser().resolve())

    def confine(self, body: NewStudy, ray_address: str | None = None) -> StudyRequest:
        """The same request with every path made absolute, or an error."""
        for name in ("base", "teacher", "field", "encoding", "space", "tune_on", "tune_refs"):
            with about(name):
                from_json(Line | None, getattr(body, name), name)  # type: ignore[arg-type]
        with about("base"):
            bases = ",".join(map(self._base, body.bases))
        with about("teacher"):
            teacher = body.teacher and self._base(body.teacher)
        confined = {
            "base": bases,
            "teacher": teacher,
            "data": self.paths(body.data_spec, "data"),
            "old_data": self.paths(old, "old_data") if (old := body.old_data_spec) else (),
        }
        for key, names in {"space": PRESETS, "tune_on": (), "tune_refs": ()}.items():
            if (given := getattr(body, key)) and given not in names:
                with about(key):
                    confined[key] = self._file(given, names)
        return StudyRequest.of(**dict(body) | confined, ray_address=ray_address)

    def paths(self, data: DataSpec, key: str) -> list[str]:
        with about(key):
            if len(data.paths) > _MAX_PATHS:
                raise InputError(f"{key}: give at most {_MAX_PATHS} paths, or a folder or glob.")
            return [self._data(path) for path in from_json(list[Line], data.paths, key)]

    def listed(self, most: int) -> list[str]:
        """The first files that CAS has a reader for. No link to a folder is followed."""
        if self.folder is None:
            return []
        readable = (*FORMATS, ".zip")
        files = (f for f in visible_files(self.folder) if format_suffix(f.name) in readable)
        first = islice(filter(self._holds, files), most)
        return [path.relative_to(self.folder).as_posix() for path in first]

    def shown(self, text: str) -> str:
        """With the server's paths written as a request would name them."""
        places = [(uploads.folder(), uploads.SCHEME), (self.folder, ""), (home(), "CAS_HOME/")]
        for place, name in places:
            if place and place.parent != place:
                text = text.replace(f"{place}{os.sep}", name)
        return text

    def _base(self, given: str) -> str:
        """As on the command line, only a model's folder hides a study or a Hub id."""
        is_name = _ALIAS_OR_HUB_ID.fullmatch(given)
        is_folder = self.folder is not None and os.path.isdir(self.folder / given)
        if given in (AUTO, "none", *ALIASES) or (is_name and not is_folder):
            return given
        folder = self._path(given)
        if not is_folder or "," in str(folder):
            raise InputError(
                f"The model {given!r} must be an alias, a Hub id, a study, or a folder under "
                "--data-root with no comma in its path."
            )
        for file in folder.iterdir():
            self._check(file, given)
        return given if is_name and not holds_model(folder) else str(folder)

    def _data(self, given: str) -> str:
        if given in NAMED:
            return given
        if given.startswith(uploads.SCHEME):
            return str(uploads.path_of(given))
        path = self._path(given)
        if not os.path.lexists(path):
            path = Path(glob.escape(str(self.folder)), given)
        files = DataSpec(paths=(str(path),)).files()
        if files == [Path(os.path.realpath(path))] and not os.path.lexists(path):
            raise InputError(
                f"There is no file or folder {given!r} under --data-root. "
                f"The named corpora are {', '.join(NAMED)}."
            )
        for file in files:
            self._check(file, given)
        return str(path)

    def _file(self, given: str, names: Sequence[str]) -> str:
        """`names` are what the request could have given in place of a file."""
        path = uploads.path_of(given) if given.startswith(uploads.SCHEME) else self._path(given)
        if not os.path.isfile(path):
            choices = ", ".join([*names, "an upload"])
            raise InputError(f"{given!r} must be {choices} or one file under --data-root.")
        return str(path)

    def _path(self, given: str) -> Path:
        if self.folder is None:
            raise InputError(
                f"{given!r} would be a path, and this server offers no files. "
                "Start it with --data-root FOLDER."
            )
        if ".." in Path(given).parts:  # After a wildcard, it could lead anywhere.
            raise _outside(given)
        self._check(self.folder / given, given)
        return self.folder / given

    def _check(self, path: Path, given: str) -> None:
        if not self._holds(path):
            raise _outside(given)

    def _holds(self, path: Path) -> bool:
        return bool(self.folder and Path(os.path.realpath(path)).is_relative_to(self.folder))


def _outside(given: str) -> InputError:
    return InputError(
        f"{given!r} leads outside the server's --data-root. Name a path below that folder, "
        "with no '..' and no link that leaves it."
    )
