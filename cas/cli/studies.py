"""`cas status`, `cas compare`, `cas stop` and `cas delete`, none of which imports torch or Ray."""

from typing import Annotated

from typer import Argument, Typer

from cas.cli import options
from cas.cli.output import errors, print_json, results, show

app = Typer()


@app.command()
def status(
    study: Annotated[str | None, Argument(metavar="[STUDY]", show_default=False)] = None,
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """List the studies, or show one with its trials."""
    from cas.cli import drawing
    from cas.schemas.studies import StudySummary
    from cas.store.studies import open_studies

    with open_studies(storage) as studies:
        one = None if study is None else studies.view(study)
        every = [] if one else [StudySummary.of(each) for each in studies.all()]
    if one:
        trials = sorted(one.trials + one.waiting, key=lambda trial: trial.number)
        lines = (drawing.legend(), *map(drawing.trial_line, trials), *drawing.study_lines(one))
        show(one, as_json, *lines, *filter(None, [one.error]))
    elif as_json:
        print_json([each.plain() for each in every])
    elif every:
        results.print(drawing.studies_table(every))
    else:
        errors.print("No studies yet. Start one: cas search --base bert-tiny --budget 5min")


@app.command()
def compare(
    study: Annotated[list[str], Argument(metavar="STUDY...", help="NAME stands for its seeds.")],
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """Set studies side by side, each against the first."""
    from cas.cli.drawing import comparison_lines
    from cas.store.studies import open_studies

    with open_studies(storage) as studies:
        compared = studies.compare(study)
    show(compared, as_json, *comparison_lines(compared))


@app.command()
def stop(
    study: options.StudyName, storage: options.Storage = None, as_json: options.AsJson = False
) -> None:
    """Stop a running study, keeping all that it has finished."""
    from cas.run import manage
    from cas.schemas.studies import StudySummary
    from cas.store.studies import open_studies

    with open_studies(storage) as studies:
        stopped = manage.stop(studies, study)
    show(StudySummary.of(stopped), as_json, f"{study} is {stopped.state}.")


@app.command()
def delete(
    study: options.StudyName, storage: options.Storage = None, as_json: options.AsJson = False
) -> None:
    """Remove a study's trials and checkpoints for good. Exported models stay."""
    from cas.run import manage
    from cas.store.studies import open_studies

    with open_studies(storage) as studies:
        manage.delete(studies, study)
    show({"study": study, "deleted": True}, as_json, f"{study} is deleted.")
