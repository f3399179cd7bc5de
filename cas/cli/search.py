"""`cas search`, `cas train` and `cas resume`."""

import shlex
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Context, Option, Typer

from cas.cli import options
from cas.cli.output import errors, show
from cas.errors import CasError
from cas_spaces.coordinates import COORDINATES
from cas_spaces.coordinates.target import Format

if TYPE_CHECKING:
    from cas.schemas.requests import StudyRequest
    from cas.schemas.studies import Study, StudySummary
    from cas.store.studies import Studies

app = Typer()

Workers = Annotated[int | None, Option(help="Trials at a time. By default, one for each GPU.")]


@app.command(**options.TAKES_PATHS)
def search(
    context: Context,
    budget: options.Budget,
    base: Annotated[
        str, Option(help="An alias, Hub id, folder or study; auto chooses. Several, as a,b, race.")
    ] = "auto",
    data: options.Data = None,
    field: options.Field = None,
    unit: options.Unit = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    read_as: options.ReadAs = None,
    keep_whitespace: options.KeepWhitespace = False,
    old_data: options.OldData = None,
    study: options.NewName = None,
    strategy: Annotated[
        str, Option(help="coordinate, start, paper, random, tpe or none.")
    ] = "coordinate",
    space: Annotated[
        str | None, Option(help="default, paper, paper-freeze, paper-lstm or a TOML file.")
    ] = None,
    blend: options.Blend = "auto",
    public_text: options.PublicText = False,
    max_latency: Annotated[
        str | None, Option(help="As 20ms, to score a text of 32 tokens on one CPU thread.")
    ] = None,
    max_size: Annotated[str | None, Option(help="As 100MB, for the export.")] = None,
    target: Annotated[Format, Option(help="The export format that the winner must fit.")] = "cas",
    workers: Workers = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    seeds: Annotated[
        str | None, Option(help="As 0,1,2: a study for each, in turn, each with the whole budget.")
    ] = None,
    steps: Annotated[
        int | None, Option(help="Size slices in steps, for a repeatable search.")
    ] = None,
    ray_address: options.RayAddress = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and stop.")] = False,
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """Search for the best language model that a base, a text and a budget allow."""
    given = locals() | {"data": options.data_paths(context, data)}
    given["seeds"] = None if seeds is None else seeds.split(",")
    from cas.cli.drawing import plan_table
    from cas.cli.progress import Display
    from cas.run import study as run
    from cas.schemas.plans import Plan
    from cas.schemas.requests import StudyRequest
    from cas.store.studies import open_studies

    request = StudyRequest.among(given)
    if dry_run:
        with Display(prints_plan=False) as display:
            plan = Plan.of(run.dry_run(request, storage, display, options.seconds_since_start()))
        show(plan, as_json, plan_table(plan))
        return
    with open_studies(storage) as studies:
        if request.seeds:
            _search_seeds(request, studies, as_json)
            return
        with Display() as display:
            name = run.start(request, studies, display, options.seconds_since_start()).name
        _conclude(studies.view(name), as_json)


def _search_seeds(request: "StudyRequest", studies: "Studies", as_json: bool) -> None:
    """The seeds that have run are shown even if a later one is refused."""
    from cas.cli.drawing import comparison_lines
    from cas.cli.progress import Display
    from cas.run.study import start_seeds

    names: list[str] = []
    try:
        with Display() as display:
            for name in start_seeds(request, studies, display, options.seconds_since_start()):
                names.append(name)
    finally:
        if names:
            compared = studies.compare(names)
            show(compared, as_json, *comparison_lines(compared))
    _explain_end(compared.groups[-1].studies[-1])


def _with_coordinates(command: Callable[..., None]) -> Callable[..., None]:
    """Give a flag to each registered coordinate, in the place of the command's `**coordinates`."""
    *own, _ = signature(command).parameters.values()
    flags = [
        Parameter(
            each.keyword,
            Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                each.flag_type | None, Option(help=each.help, rich_help_panel="Coordinates")
            ],
        )
        for each in COORDINATES.values()
    ]
    command.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
    command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
    return command


@app.command(**options.TAKES_PATHS)
@_with_coordinates
def train(
    context: Context,
    budget: options.Budget,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the model.")],
    base: Annotated[str | None, Option(help="An alias, Hub id, folder or study.")] = None,
    like: Annotated[
        str | None, Option(metavar="STUDY", help="Reuse its best architecture.")
    ] = None,
    data: options.Data = None,
    field: options.Field = None,
    unit: options.Unit = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    read_as: options.ReadAs = None,
    keep_whitespace: options.KeepWhitespace = False,
    old_data: options.OldData = None,
    study: options.NewName = None,
    blend: options.Blend = "auto",
    public_text: options.PublicText = False,
    workers: Annotated[
        int | None, Option(help="How many share each batch: by default one, or all of a cluster.")
    ] = None,
    ray_address: options.RayAddress = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    steps: Annotated[int | None, Option(help="Train for this many steps.")] = None,
    storage: options.Storage = None,
    as_json: options.AsJson = False,
    **coordinates: Any,
) -> None:
    """Train one architecture, without searching. Whatever is not given follows from the budget."""
    given = locals() | {"data": options.data_paths(context, data)}
    from cas.cli.drawing import saved_lines
    from cas.cli.progress import Display
    from cas.run import manage
    from cas.run import study as run
    from cas.store.studies import open_studies

    with open_studies(storage) as studies, Display() as display:
        request = manage.training_request(studies, like, coordinates, given)
        model = run.trained(
            run.start(request, studies, display, options.seconds_since_start()), out
        )
    show(model, as_json, *saved_lines(model))


@app.command(**options.TAKES_PATHS)
def resume(
    context: Context,
    study: options.StudyName,
    add_budget: Annotated[str | None, Option(help="More time, as 10min or 2gpu-hours.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH...", help="Where the same text is now, if it moved.")
    ] = None,
    workers: Workers = None,
    device: Annotated[Literal["auto", "cpu", "cuda"] | None, Option(help="Another device.")] = None,
    ray_address: Annotated[str | None, Option(help="Another cluster, or local.")] = None,
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """Go on with a stopped or interrupted study, or give a finished one more budget."""
    given = locals() | {"data": options.data_paths(context, data) if data or context.args else ()}
    from cas.cli.progress import Display
    from cas.run import study as run
    from cas.schemas.requests import ResumeRequest
    from cas.store.studies import open_studies

    with open_studies(storage) as studies:
        with Display() as display:
            run.resume(
                study, ResumeRequest.among(given), studies, display, options.seconds_since_start()
            )
        _conclude(studies.view(study), as_json)


def _conclude(study: "Study", as_json: bool) -> None:
    from cas.cli.drawing import study_lines

    show(study, as_json, *study_lines(study))
    _explain_end(study)


def _explain_end(study: "StudySummary") -> None:
    if study.error and study.state != "finished":
        raise CasError(study.error)
    if study.state == "stopped":
        errors.print(f"Stopped. To go on: cas resume {shlex.quote(study.study)}", soft_wrap=True)
