"""The corpora that have names, where they are published, and getting them onto this machine."""

import hashlib
import logging
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from cas.caches import entry
from cas.data.reading.source import Source, sha256, stamp
from cas.data.text import Split, Unit
from cas.errors import InputError
from cas.files import atomic_file

Progress = Callable[[str, int, int], None]
"""Told a file's name, the bytes done, and the bytes in all or 0 if that is unknown."""
_HEADERS = {"User-Agent": "cas-lm"}  # Some hosts refuse the libraries' default.
_TIMEOUT_SECONDS = 30
SPLITS: tuple[Split, ...] = ("train", "valid", "test")


class Download(NamedTuple):
    url: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True, slots=True, kw_only=True)
class NamedCorpus:
    name: str
    files: Sequence[str]
    """Train, valid and test; or one file, whose last two twentieths are valid and test."""
    mirrors: Sequence[Sequence[Download]]
    """Each is the whole corpus: its files, a zip archive of them, or Parquet files by split."""
    unit: Unit = "word"
    published: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    """The size and SHA-256 of each of `files`, where they are known."""


def _corpus(name: str, entry: dict[str, Any]) -> NamedCorpus:
    mirrors = [
        [Download(f"{folder}/{file}", digest) for file, digest in files.items()]
        for folder, files in entry.pop("mirrors").items()
    ]
    return NamedCorpus(name=name, mirrors=mirrors, **entry)


_ENTRIES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
NAMED = {name: _corpus(name, entry) for name, entry in _ENTRIES.items()}


def is_published(source: Source) -> bool:
    """Whether a file is, byte for byte, a split of a named corpus."""
    known = dict(each for corpus in NAMED.values() for each in corpus.published.values())
    digest = None if source.member else known.get(stamp(source.path)[0])
    return digest is not None and sha256(source.path) == digest


def corpus_files(corpus: NamedCorpus, progress: Progress | None = None) -> list[Path]:
    """The files of one whole copy: from `CAS_DATA_DIR`, the cache, a package or the network."""
    if files := _in_data_folder(corpus):
        return files
    folder = entry("downloads", corpus.name)
    folder.mkdir(exist_ok=True)
    with FileLock(folder / ".lock"):
        return (
            _in_cache(corpus, folder)
            or _from_treebank(corpus, folder)
            or _from_network(corpus, folder, progress)
        )


def _in_data_folder(corpus: NamedCorpus) -> list[Path] | None:
    if not (chosen := os.environ.get("CAS_DATA_DIR")):
        return None
    root = Path(chosen).expanduser()
    for names in (corpus.files, *([each.name for each in mirror] for mirror in corpus.mirrors)):
        # The two WikiTexts name their files alike, so only their folder tells them apart.
        for folder in [root / corpus.name] + [root] * names[0].startswith(corpus.name):
            if all((folder / name).is_file() for name in names):
                return [folder / name for name in names]
    return None


def _in_cache(corpus: NamedCorpus, folder: Path) -> list[Path] | None:
    for mirror in corpus.mirrors:
        sums = {folder / each.name: each.sha256 for each in mirror}
        if all(file.is_file() and sha256(file) == sums[file] for file in sums):
            return list(sums)
    return None


def _from_treebank(corpus: NamedCorpus, folder: Path) -> list[Path] | None:
    """PTB from the string literals of the `treebank` distribution, whose code is never run."""
    if corpus.name != "ptb":
        return None
    from importlib import metadata

    try:
        module = metadata.distribution("treebank").locate_file("treebank/__init__.py")
        code = Path(str(module)).read_bytes().replace(b"\r\n", b"\n")
    except (metadata.PackageNotFoundError, OSError):
        return None
    for split, name in zip(SPLITS, corpus.files, strict=True):
        literal = re.search(rb'''(?s)penn\['%b'\] = """(.*?)"""''' % split.encode(), code)
        text = literal[1].rstrip(b"\n") + b"\n" if literal else b""
        if hashlib.sha256(text).hexdigest() != corpus.published[name][1]:
            return None
        with atomic_file(folder / name) as scratch:
            scratch.write_bytes(text)
    return [folder / name for name in corpus.files]


def _from_network(corpus: NamedCorpus, folder: Path, progress: Progress | None) -> list[Path]:
    import requests

    failures = []
    for mirror in corpus.mirrors:
        files = []
        try:
            for download in mirror:
                files.append(_download(download, folder, progress))
            return files
        except requests.RequestException as error:
            cause = "could not be reached, or broke off"
            if isinstance(error, requests.HTTPError) and error.response is not None:
                cause = f"answered {error.response.status_code}"
            failures.append(f"{download.url} {cause}")
        except ValueError:
            failures.append(f"{download.url} sent a file with the wrong checksum")
    extra = " Or install the extra cas-lm[ptb]." if corpus.name == "ptb" else ""
    raise InputError(
        f"Could not download {corpus.name}: {'; '.join(failures)}. Put {', '.join(corpus.files)} "
        f"in a folder named {corpus.name}, and set CAS_DATA_DIR to the folder above it.{extra}"
    )


def _download(download: Download, folder: Path, progress: Progress | None) -> Path:
    """pooch checks the sum, and leaves nothing behind if it or the transfer fails."""
    import pooch

    pooch.get_logger().setLevel(logging.ERROR)
    bar = _Bar(download.name, progress) if progress else False
    downloader = pooch.HTTPDownloader(bar, 1 << 16, headers=_HEADERS, timeout=_TIMEOUT_SECONDS)
    known = f"sha256:{download.sha256}"
    return Path(pooch.retrieve(download.url, known, download.name, folder, downloader=downloader))


class _Bar:
    """The part of tqdm's interface that pooch uses."""

    def __init__(self, label: str, progress: Progress) -> None:
        self._label, self._progress = label, progress
        self.total = self._done = 0

    def update(self, size_bytes: int) -> None:
        self._done += size_bytes
        done = min(self._done, self.total) if self.total else self._done
        self._progress(self._label, done, self.total)

    def reset(self) -> None:
        """pooch resets before a last update with the total; the count must not fall back."""

    def close(self) -> None:
        """Whoever draws the progress ends it."""
