"""A study's model as one archive."""

import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from cas.errors import CasError, InputError


def export_archive(
    flags: list[str], name: str, folder: Path, environment: Mapping[str, str]
) -> Path:
    """In a process of its own: tracing a model would hold up every other request."""
    command = [sys.executable, "-P", "-m", "cas", "export", *flags, "--json", "--", name, "model"]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )
    if done.returncode:
        cause = done.stderr.rpartition("Error: ")[2].strip() or "The export's process was ended."
        raise (InputError if done.returncode == 2 else CasError)(cause)
    with zipfile.ZipFile(archive := folder / "model.zip", "w", strict_timestamps=False) as packed:
        for file in sorted((folder / "model").iterdir()):
            packed.write(file, f"model/{file.name}")
            file.unlink()
    return archive
