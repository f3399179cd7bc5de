"""Where CAS keeps its state."""

import os
from pathlib import Path


def home() -> Path:
    """`CAS_HOME`, or the platform's user data folder."""
    if chosen := os.environ.get("CAS_HOME"):
        return Path(chosen).expanduser().resolve()
    import platformdirs  # The training loop imports this module, and must not need it.

    return platformdirs.user_data_path("cas")


def cache_folder(kind: str) -> Path:
    """A folder for things that can be made again, and so may be deleted between runs."""
    folder = home() / "cache" / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder
