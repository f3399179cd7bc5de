"""The commands that run, show and remove studies."""

import shlex
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from rich.table import Table
from typer import Argument, Option

from cas import caches
from cas.cli import drawing, options
from cas.cli.options import AsJson, Storage, StudyName
from cas.cli.output import errors, show
from cas.cli.progress import Display
from cas.errors import CasError, InputError
from cas.files import cache_folder
from cas.run import manage
from cas.schemas.requests import ResumeRequest, ServeRequest, StudyRequest, TrainRequest
from cas.schemas.studies import StudySummary
from cas.store.studies import Studies, open_studies
from cas_api.dashboard import write_report


def search(
    request: StudyRequest,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and stop.")] = False,
    storage: Storage = None,
    as_json: AsJson = False,
) -> None:
    """Search for the best language model that a base, a text and a budget allow."""
    from cas.run import study as run

    if dry_run:
        with Display(prints_plan=False) as display:
            plan = run.dry_run(request, storage, display, options.seconds_since_start())
        show(plan, as_json, drawing.plan_table(plan, explained=True))
        return
    names: list[str] = []
    with open_studies(storage) as studies:
        try:
            with Display() as display:
                names += run.start_seeds(request, studies, display, options.seconds_since_start())
        finally:  # The seeds that have run are shown even if a later one is refused.
            if request.seeds and names:
                compare(names, storage, as_json)
        _conclude(studies, names[-1], as_json, is_shown=bool(request.seeds))


def train(request: TrainRequest, storage: Storage = None, as_json: AsJson = False) -> None:
    """Train one architecture, without searching. What is not given follows from the budget."""
    from cas.run import study as run

    with open_studies(storage) as studies, Display() as display:
        asked = manage.training_request(studies, request)
        study = run.start(asked, studies, display, options.seconds_since_start())
    model = run.trained(study, request.out)
    show(model, as_json, *drawing.saved_lines(model))


def resume(
    study: StudyName, request: ResumeRequest, storage: Storage = None, as_json: AsJson = False
) -> None:
    """Go on with a stopped or interrupted study, or give a finished one more budget."""
    from cas.run import study as run

    with open_studies(storage) as studies:
        with Display() as display:
            run.resume(study, request, studies, display, options.seconds_since_start())
        _conclude(studies, study, as_json)


def _conclude(studies: Studies, name: str, as_json: bool, is_shown: bool = False) -> None:
    study = studies.view(name)
    if not is_shown:
        show(study, as_json, *drawing.study_lines(study))
    if study.error and study.state != "finished":
        raise CasError(study.error)
    if study.state == "stopped":
        errors.print(f"Stopped. To go on: cas resume {shlex.quote(name)}", soft_wrap=True)


def status(
    study: Annotated[str | None, Argument(metavar="[STUDY]", help="By default, all.")] = None,
    storage: Storage = None,
    as_json: AsJson = False,
) -> None:
    """List the studies, or show one with its trials."""
    with open_studies(storage) as studies:
        if study is not None:
            one = studies.view(study)
            show(one, as_json, *drawing.trial_lines(one), *drawing.study_lines(one))
            return
        every = [StudySummary.of(each) for each in studies.all()]
    hint = "No studies yet. Start one: cas search --base bert-tiny --budget 5min"
    show(every, as_json, drawing.studies_table(every) if every else hint)


def compare(
    study: Annotated[list[str], Argument(metavar="STUDY...", help="A name stands for its seeds.")],
    storage: Storage = None,
    as_json: AsJson = False,
) -> None:
    """Set studies side by side, each against the first."""
    with open_studies(storage) as studies:
        compared = studies.compare(study)
    show(compared, as_json, *drawing.comparison_lines(compared))


def stop(study: StudyName, storage: Storage = None, as_json: AsJson = False) -> None:
    """Stop a running study, keeping all that it has finished."""
    with open_studies(storage) as studies:
        stopped = manage.stop(studies, study)
    show(StudySummary.of(stopped), as_json, f"{study} is {stopped.state}.")


def delete(study: StudyName, storage: Storage = None, as_json: AsJson = False) -> None:
    """Remove a study's trials and checkpoints for good. Exported models stay."""
    with open_studies(storage) as studies:
        manage.delete(studies, study)
    show({"study": study, "deleted": True}, as_json, f"{study} is deleted.")


def cache(
    kind: Annotated[
        list[str] | None, Argument(metavar="[KIND]...", help="By default, all.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Remove all that is not in use.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show or clear what CAS can make again. CAS_CACHE_LIMIT bounds it."""
    kinds, limit = tuple(kind or caches.KINDS), caches.limit_bytes()
    if unknown := set(kinds) - set(caches.KINDS):
        raise InputError(f"There is no cache {min(unknown)!r}: choose {', '.join(caches.KINDS)}.")
    freed = sum(each.size_bytes for each in caches.trim(0, kinds)) if clear else 0
    every, rows = caches.entries(), {}
    table = Table("Cache", "Entries", "In use", "Size", "Holds", box=None, pad_edge=False)
    for name in kinds:
        own = [each for each in every if each.path.parent.name == name]
        used, size = sum(each.in_use for each in own), sum(each.size_bytes for each in own)
        rows[name] = {"entries": len(own), "in_use": used, "size_bytes": size}
        table.add_row(name, str(len(own)), str(used), decimal(size), caches.KINDS[name])
    folder, total = cache_folder(""), sum(each.size_bytes for each in every)
    line = f"Freed {decimal(freed)}. " * clear + f"{decimal(total)} of {decimal(limit)}"
    sizes = {"size_bytes": total, "limit_bytes": limit, "freed_bytes": freed}
    show({"folder": str(folder), **sizes, "caches": rows}, as_json, table, f"{line}, in {folder}")


def report(
    study: StudyName,
    out: Annotated[Path, Option(metavar="FILE.html", help="Where to write it.")],
    storage: Storage = None,
    as_json: AsJson = False,
) -> None:
    """Write a study's dashboard as one file that needs no server and no network."""
    with open_studies(storage) as studies:
        write_report(studies, study, out)
    show({"study": study, "out": str(out)}, as_json, f"Wrote {out}.")


def serve(request: ServeRequest) -> None:
    """Serve the dashboard and the REST API. If CAS_TOKEN is set, requests must bear it."""
    from cas_api import server

    server.serve(request, lambda line: errors.print(line, soft_wrap=True))
