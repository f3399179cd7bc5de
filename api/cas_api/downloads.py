"""A study's model as one archive."""

import multiprocessing
import zipfile
from multiprocessing.connection import Connection
from pathlib import Path

from cas.errors import CasError
from cas.schemas.requests import ExportRequest
from cas.store.studies import Studies


def export_archive(request: ExportRequest, studies: Studies) -> Path:
    """A zip file beside `request.out`, whose files are moved into it."""
    _export_in_child(request, studies.database.url.render_as_string(hide_password=False))
    archive = request.out.with_suffix(".zip")
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
        for file in sorted(request.out.iterdir()):
            packed.write(file, f"{request.out.name}/{file.name}")
            file.unlink()
    return archive


def _export_in_child(request: ExportRequest, storage: str) -> None:
    """Tracing a model would hold up every other request, and its memory would stay taken."""
    context = multiprocessing.get_context("spawn")  # Forking a server's threads is unsafe.
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_export, args=(request, storage, sender), daemon=True)
    with sender:
        child.start()
    try:
        with receiver:
            error = receiver.recv()
    except EOFError:
        error = CasError("The export's process ended early. The server's log has any cause.")
    child.join()
    if error:
        raise error


def _export(request: ExportRequest, storage: str, outcome: Connection) -> None:
    from cas.exporting.writing import export_model

    try:
        export_model(request, storage, is_study=True)
    except CasError as error:
        outcome.send(error)
    except OSError as error:
        outcome.send(CasError(f"Cannot write the export: {error.strerror or error}."))
    else:
        outcome.send(None)
