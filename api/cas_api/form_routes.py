"""What comes before a search: a file, a look at its text, and the plan."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from starlette.concurrency import run_in_threadpool

from cas.data.catalogue import NAMED
from cas.data.reading.finding import find
from cas.data.reading.formats import check_has_fields, has_fields, read_rows
from cas.data.sources import DataSpec
from cas.data.summary import Summary
from cas.data.text import Split
from cas.errors import FieldError, about
from cas.progress import Observer
from cas.schemas.base import Line, View
from cas.schemas.plans import Plan
from cas.schemas.requests import NewStudy, ReadRequest
from cas_api import uploads
from cas_api.problems import documented
from cas_api.service import TheService

_MOST_FILES = 1000
_TEXTS, _CHARACTERS, _ROWS_READ = 5, 300, 1000
_FILE = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}

router = APIRouter(tags=["preparing"], responses=documented(400, 413))


class Files(View):
    files: list[str]
    """Uploads, newest first, and then the first thousand under the data root."""
    uploaded_at: dict[str, float]
    """For each upload, in seconds since the epoch."""
    upload_limit_bytes: int


class ToPreview(ReadRequest):  # type: ignore[misc]
    data: Line


class Preview(View):
    texts: list[str]
    """The first few as CAS reads them, cut short. None until a field has been chosen."""
    fields: list[str]
    notes: list[str]


class Planned(Plan):
    words: dict[Split, int]
    notes: list[str]


@router.get("/files")
def list_files(service: TheService) -> Files:
    """What `data` can name, beside the named corpora."""
    files = [*(times := uploads.listed()), *service.root.listed(_MOST_FILES)]
    return Files(files=files, uploaded_at=times, upload_limit_bytes=service.upload_bytes)


@router.post("/uploads", status_code=201, openapi_extra={"requestBody": _FILE})
async def upload(
    name: Annotated[str, Query(max_length=1000, description="Its suffix tells its format.")],
    service: TheService,
    request: Request,
) -> dict[Literal["data"], str]:
    """The body is the file, and the answer what to give as `data`.

    One that no study uses is removed after a day.
    """
    await run_in_threadpool(lambda: uploads.remove_unused(service.studies.all()))
    with about("data"):
        return {"data": await uploads.receive(name, request.stream())}


@router.delete("/uploads", status_code=204, responses=documented(409))
def remove_upload(data: Line, service: TheService) -> None:
    uploads.remove(data, service.studies.all())


@router.post("/preview")
def preview(body: ToPreview, service: TheService) -> Preview:
    """Of the first file that `data` names."""
    spec = DataSpec(paths=(body.data,), **body.as_keywords())
    found = Preview(texts=[], fields=[], notes=[])
    if body.data in NAMED:
        return found
    reading = spec.reading(found.notes.append)
    with about("data"):
        source = find(service.root.paths(spec, "data"), reading)[0].source
        check_has_fields([source], reading)
        try:
            if has_fields(source, reading):  # No file has this field, so all of them are listed.
                next(read_rows(source, replace(spec.reading(), field="\0")), None)
        except FieldError as error:
            found.fields = list(error.choices[:_MOST_FILES])
        with suppress(*[FieldError] * (body.field is None)):
            texts = (row.text for row in islice(read_rows(source, reading), _ROWS_READ))
            found.texts = [text[:_CHARACTERS] for text in islice(filter(None, texts), _TEXTS)]
    found.notes = list(map(service.root.shown, dict.fromkeys(found.notes)))
    return found


class _Noting(Observer):
    def __init__(self) -> None:
        self.words, self.notes = dict[Split, int](), list[str]()

    def chose(self, reason: str) -> None:
        self.notes.append(reason)

    def corpus(self, base: str, summary: Summary) -> None:
        self.words = summary.words
        self.notes += summary.corpus.notes
        if summary.losses:
            self.notes.append(f"{base} is not charged for: {', '.join(summary.losses)}.")


@router.post("/plan", responses=documented(429))
def plan_study(body: NewStudy, service: TheService) -> Planned:
    """As `cas search --dry-run`. It fetches the base and times it, and stores no study."""
    from cas.run.study import dry_run

    request, seen = service.root.confine(body, service.ray_address), _Noting()
    storage = service.studies.database.url_with_password
    with service.alone():
        service.launcher.check_room()
        plan = dry_run(request, storage, seen, cwd_counts=False)
    notes = list(map(service.root.shown, dict.fromkeys(seen.notes)))
    return Planned(**dict(plan), words=seen.words, notes=notes)
