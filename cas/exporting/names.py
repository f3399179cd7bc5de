"""What a name given as MODEL or as `--base` stands for. Every command asks here."""

from collections.abc import Callable
from pathlib import Path

from cas.errors import InputError
from cas.exporting.onnx import ONNX_FILE
from cas.pretrained.hub import ALIASES, SCRATCH, holds_model
from cas.records.studies import Study

FindStudy = Callable[[str], Study | None]


def resolve_model(name: str, find_study: FindStudy) -> Path | Study | None:
    """A model's folder, else a study, else None: the name is then an alias or a Hub id.

    A folder that holds no model, such as one of data, hides nothing. `find_study` is called only
    if there is no such folder, so that opening one needs no database.
    """
    folder = Path(name).expanduser()
    if name and holds_model(folder):
        return folder.resolve()
    if study := find_study(name):
        return study
    if name and (folder / ONNX_FILE).is_file():
        raise InputError(
            f"{name} holds a model in the onnx format, which only ONNX Runtime can run. "
            "Name the study or the CAS folder that it was exported from."
        )
    return None


def resolve_base(name: str, find_study: FindStudy) -> Path | Study | None:
    """As `resolve_model`, but a published base's name always means that base.

    Otherwise `--base gpt2 --out gpt2` would change what the next `--base gpt2` starts from.
    """
    if name in ALIASES or name in SCRATCH:
        return None
    is_hub_id = name.count("/") == 1
    return resolve_model(name, lambda name: None if is_hub_id else find_study(name))
