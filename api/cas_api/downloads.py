"""A study's model as one archive."""

import multiprocessing
import zipfile
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from cas.errors import CasError
from cas.schemas.requests import ExportRequest
from cas.store.studies import Studies


def export_archive(request: ExportRequest, studies: Studies) -> Path:
    """A zip file beside `request.out`, whose files are moved into it.

    A child exports it: tracing a model here would hold up every request, and keep its memory.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            child.submit(_export, request, studies.database.url_with_password).result()
        except BrokenProcessPool:
            raise CasError("The export's process ended early. See the server's log.") from None
    archive = request.out.with_suffix(".zip")
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
        for file in sorted(request.out.iterdir()):
            packed.write(file, f"{request.out.name}/{file.name}")
            file.unlink()
    return archive


def _export(request: ExportRequest, storage: str) -> None:
    from cas.exporting.writing import export_model  # It imports torch.

    export_model(request, storage, is_study=True)
