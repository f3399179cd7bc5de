"""The routes for studies and their trials, and the pages."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import sqlalchemy as sa
from fastapi import APIRouter, Query, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse, StreamingResponse
from pydantic import Field, NonNegativeInt

from cas.controller.reporting.gains import Step
from cas.controller.search.strategies import STRATEGIES
from cas.data.catalogue import NAMED
from cas.data.options import HELP
from cas.data.sources import DataSpec
from cas.files import cache_folder
from cas.pretrained.hub import ALIASES
from cas.records.studies import Study
from cas.run import manage
from cas.schemas.base import Line, View
from cas.schemas.comparisons import Comparison
from cas.schemas.requests import (
    BlendChoice,
    ExportFormat,
    ExportRequest,
    NewStudy,
    ResumeRequest,
    Resumption,
)
from cas.schemas.studies import Study as StudyView
from cas.schemas.studies import StudySummary, Trial
from cas.store import queries
from cas.store.folder import folder_of
from cas_api import uploads
from cas_api.dashboard import page, plotly_file
from cas_api.downloads import export_archive
from cas_api.problems import documented
from cas_api.service import PREFIX, Service, StudyName, TheService
from cas_api.trial_csv import csv_chunks
from cas_spaces.coordinates.precision import Precision
from cas_spaces.space import PRESETS, as_toml

S = TypeVar("S", bound=StudySummary)

studies = APIRouter(tags=["studies"])
trials = APIRouter(prefix="/studies/{name}", tags=["trials"], responses=documented(404))
site = APIRouter()
"""What lies outside the API, holds no data, and so needs no token."""

Wait = Annotated[
    float, Query(ge=0, le=300, description="How many seconds to wait for the search to be running.")
]
_USUAL_WAIT_SECONDS = 25
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip")
_STILL_STARTING = {
    202: {"model": StudySummary, "description": "Still starting: ask for the study later."}
}
_HEAD = """<link rel="stylesheet" href="static/style.css">
<script type="module" src="static/dashboard.js"></script>"""


class PageQuery(queries.TrialQuery):
    limit: int = Field(50, ge=1, le=1000)
    cursor: Line | None = None
    """The `next` of the page before."""


class Download(View):
    format: ExportFormat = "cas"
    precision: Precision | None = None
    blend: BlendChoice = "auto"
    trial: int | None = None


class TrialPage(View):
    items: list[Trial]
    next: str | None
    """The `cursor` of the following page, or null on the last."""


@studies.get("/studies")
def list_studies(service: TheService) -> list[StudySummary]:
    """Newest first."""
    return [_shown(StudySummary.of(study), service) for study in service.studies.all()]


@studies.post("/studies", status_code=201, responses=documented(400, 409, 413) | _STILL_STARTING)
def start_study(
    body: NewStudy,
    service: TheService,
    asked: Request,
    response: Response,
    wait: Wait = _USUAL_WAIT_SECONDS,
) -> StudySummary:
    """The search is a process of its own, which goes on if the server stops.

    With `seeds`, the answer is the first study. Each of the others appears when its turn comes.
    """
    request = service.root.confine(body, service.ray_address)
    return _shown(_launched(service.launcher.start(request, wait), asked, response), service)


@studies.get("/studies/{name}", responses=documented(404))
def get_study(name: StudyName, service: TheService, since: NonNegativeInt = 0) -> StudyView:
    """As `cas status STUDY --json` gives it, with its trials from the number `since` on."""
    study = service.studies.get(name)
    return _shown(StudyView.with_trials(study, service.studies.trials(study), since), service)


@studies.delete("/studies/{name}", status_code=204, responses=documented(404, 409))
def delete_study(name: StudyName, service: TheService) -> None:
    """Its trials and checkpoints go for good. One that is running must be stopped first."""
    manage.delete(service.studies, name)
    uploads.remove_unused(service.studies.all())


@studies.get("/studies/{name}/request", responses=documented(404))
def get_request(name: StudyName, service: TheService) -> dict[str, Any]:
    """The body that would start this study again.

    A study keeps its space and its n-best lists, and not their paths, so it gives them as uploads.
    """
    study, shown = service.studies.get(name), service.root.shown
    asked, settings = manage.request_of(study), study.settings
    if "space" not in asked:  # It is none of the presets.
        asked["space"] = uploads.keep("space.toml", as_toml(settings.space).encode())
    if settings.tune_on:
        (lists,) = map(Path, folder_of(study).located(DataSpec(paths=(settings.tune_on,))).paths)
        if lists.exists():
            asked["tune_on"] = uploads.keep(lists.name, lists.read_bytes())
    for key in asked.keys() & {"data", "old_data"}:
        asked[key] = list(map(shown, asked[key]))
    return asked | {key: shown(asked[key]) for key in asked.keys() & {"base", "teacher"}}


@studies.get("/studies/{name}/export", response_class=FileResponse, responses=documented(404, 429))
def download_model(
    name: StudyName, service: TheService, asked: Annotated[Download, Query()]
) -> StreamingResponse:
    """Its best model so far, or a `trial`, as `cas export` writes it, in a zip archive."""
    service.studies.get(name)
    with service.alone(), TemporaryDirectory(dir=cache_folder("exports")) as folder:
        request = ExportRequest.of(**dict(asked), model=name, out=Path(folder, "model"))
        file = export_archive(request, service.studies).open("rb")  # It outlives its folder.

    def chunks() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(1 << 20), b"")

    headers = {
        "Content-Disposition": f'attachment; filename="model-{asked.format}.zip"',
        "Content-Length": str(os.fstat(file.fileno()).st_size),
    }
    return StreamingResponse(chunks(), headers=headers, media_type="application/zip")


@studies.get("/comparison", responses=documented(404))
def compare_studies(
    study: Annotated[list[Line], Query(max_length=100)], service: TheService
) -> Comparison:
    """As `cas compare`. Repeat `study` for each."""
    comparison = service.studies.compare(study)
    for group in comparison.groups:
        group.studies = [_shown(each, service) for each in group.studies]
    return comparison


@studies.post("/studies/{name}/stop", responses=documented(404))
def stop_study(name: StudyName, service: TheService) -> StudySummary:
    """Answers once the search has stopped. A study that is not running is left as it is."""
    return _shown(StudySummary.of(manage.stop(service.studies, name)), service)


@studies.post("/studies/{name}/resume", responses=documented(400, 404, 409, 413) | _STILL_STARTING)
def resume_study(
    name: StudyName,
    service: TheService,
    asked: Request,
    response: Response,
    body: Resumption | None = None,
    wait: Wait = _USUAL_WAIT_SECONDS,
) -> StudySummary:
    """Go on with a stopped or interrupted study, or give a finished one more budget."""
    request = ResumeRequest.of(**dict(body or {}), ray_address=service.ray_address)
    return _shown(_launched(service.launcher.resume(name, request, wait), asked, response), service)


def _shown(view: S, service: Service) -> S:
    """Its error may name the server's files."""
    return view.model_copy(update={"error": view.error and service.root.shown(view.error)})


def _launched(study: Study, asked: Request, response: Response) -> StudySummary:
    """A proxy may serve this under a prefix that it does not tell, so it gets a relative path."""
    forwarded = any(name.startswith(_PROXY_HEADERS) for name in asked.headers)
    root = ""
    if forwarded or asked.scope["http_version"] == "1.0":
        root = "/".join([".."] * (asked.scope["path"].count("/") - 1))
    response.headers["Location"] = f"{root}{PREFIX}/studies/{quote(study.name, safe='')}"
    if study.state == "starting":
        response.status_code = 202
    return StudySummary.of(study)


@trials.get("/trials")
def list_trials(
    name: StudyName, service: TheService, query: Annotated[PageQuery, Query()]
) -> TrialPage:
    """A trial has to meet every filter that is given."""
    study = service.studies.get(name)
    found = queries.page(service.studies, study, query, query.limit, query.cursor)
    return TrialPage(items=[Trial.of(study, trial) for trial in found.trials], next=found.next)


@trials.get("/trials.csv", response_class=FileResponse)
def download_trials(
    name: StudyName, service: TheService, query: Annotated[queries.TrialQuery, Query()]
) -> StreamingResponse:
    """Every trial that meets the filters."""
    study = service.studies.get(name)
    found = (Trial.of(study, trial) for trial in queries.matching(service.studies, study, query))
    disposition = {"Content-Disposition": 'attachment; filename="trials.csv"'}
    return StreamingResponse(csv_chunks(found), headers=disposition, media_type="text/csv")


@trials.get("/front")
def get_front(name: StudyName, service: TheService) -> list[int]:
    """The study's `front` alone."""
    return service.studies.view(name).front


@trials.get("/gains")
def get_gains(name: StudyName, service: TheService) -> list[Step]:
    """The study's `gains` alone."""
    return service.studies.view(name).gains


@trials.get("/trials/{number}")
def get_trial(name: StudyName, number: int, service: TheService) -> Trial:
    study = service.studies.get(name)
    return Trial.of(study, queries.numbered(service.studies, study, number))


@site.get("/health", tags=["server"], responses=documented(403, 503))
def health(service: TheService) -> dict[str, str]:
    """Whether the server and its database answer."""
    with service.studies.database.engine.connect() as connection:
        connection.execute(sa.select(1))
    return {"status": "ok"}


@site.get("/", include_in_schema=False)
def dashboard(service: TheService) -> HTMLResponse:
    options = NewStudy.model_json_schema()["properties"]
    options["strategy"]["enum"] = [*STRATEGIES]
    for key, names in {"data": NAMED, "space": PRESETS, "base": ALIASES}.items():
        options[key]["examples"] = [*names]
    offers = {"options": options, "reading": [*HELP], "model": service.models.has_own}
    offers["onnx"] = find_spec("onnxruntime") is not None
    return HTMLResponse(page(_HEAD, offers, sources="'self'", scripts="'self'"))


@site.get("/docs", include_in_schema=False)
def reference() -> HTMLResponse:
    """Every address is relative, so that it works under a proxy's prefix."""
    files = "static-offline-docs"
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="CAS API",
        swagger_js_url=f"{files}/swagger-ui-bundle.js",
        swagger_css_url=f"{files}/swagger-ui.css",
        swagger_favicon_url=f"{files}/favicon.png",
    )


@site.get("/plotly.min.js", include_in_schema=False)
def plotly() -> FileResponse:
    return FileResponse(plotly_file(), headers={"Cache-Control": "max-age=86400"})
