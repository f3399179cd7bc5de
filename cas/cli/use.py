"""The commands that use a model."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Annotated

from typer import Argument

import cas
from cas.cli import drawing
from cas.cli.options import AsJson, Model, Storage
from cas.cli.output import errors, print_json, results, show
from cas.cli.progress import Display
from cas.data.reading.source import RowOptions
from cas.data.records import bursts, is_pipe, rereadable
from cas.data.shards import check_packable, packed_file
from cas.errors import InputError
from cas.outputs import Output, check_files
from cas.progress import Observer
from cas.schemas.requests import (
    Completing,
    EvaluationRequest,
    ExportOptions,
    ExportRequest,
    FilterRequest,
    Loading,
    Predicting,
    RescoreRequest,
    Sampling,
    ScoreRequest,
)

_STDIN = Path("/dev/stdin")
"""As an input that must not be replaced: the shell may have opened a file for it."""
_OR_STDIN = "By default, or as -, standard input."
Text = Annotated[str, Argument(metavar="TEXT", help="What has been written so far.")]


def eval_(model: Model, request: EvaluationRequest, as_json: AsJson = False) -> None:
    """Measure a model's perplexity on a corpus or a file."""
    from cas.inference.evaluation import evaluate_model

    with Display() as display:
        result = evaluate_model(model, request, display)
    show(result, as_json, *drawing.evaluation_lines(result))


def export(
    study: Annotated[str, Argument(metavar="MODEL", help="An exported folder, or a study.")],
    out: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    options: ExportOptions,
    storage: Storage = None,
    as_json: AsJson = False,
) -> None:
    """Write a model as a folder that stands alone: for CAS, transformers or ONNX Runtime."""
    from cas.exporting.writing import export_model

    model = export_model(ExportRequest(model=study, out=out, **dict(options)), storage)
    show(model, as_json, *drawing.saved_lines(model))


def score(
    model: Model,
    request: ScoreRequest,
    file: Annotated[Path | None, Argument(metavar="[FILE]", help=_OR_STDIN)] = None,
) -> None:
    """Print the log-probability of each line or row, as JSON Lines."""
    others = tuple(filter(None, (request.context_field, request.id_field)))
    runs = bursts(_input(file), RowOptions(**request.as_keywords(), others=others))
    from cas.inference.opening import open_model
    from cas.inference.scoring import score_rows

    loaded = open_model(model, request.device, request.storage, request.keep_whitespace)
    for rows in runs:
        for each in score_rows(loaded, rows, request):
            print_json(each)


def filter_(
    model: Model,
    request: FilterRequest,
    file: Annotated[
        list[Path] | None, Argument(metavar="[FILE]...", help=f"Or folders or globs. {_OR_STDIN}")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Keep the lines or rows with the lowest perplexity, unchanged and in their order."""
    from cas.run.filtering import Filtering

    paths = [_input(each) for each in file] if file else [_input(None)]
    if request.ray_address and None in paths:
        raise InputError("A cluster cannot read standard input: name files that every node sees.")
    stdout = None if as_json or request.out else sys.stdout.buffer
    with ExitStack() as stack:
        saved = [stack.enter_context(rereadable(p, request.field is not None)) for p in paths]
        job = Filtering(list(map(str, saved)), request, stdout, [_STDIN] * (None in paths))
        prints_here = stdout and stdout.isatty()  # Progress would be drawn over the rows.
        counts = job.run(model, Observer() if prints_here else stack.enter_context(Display()))
    sys.stdout.flush()
    show(counts, as_json, drawing.filtered_line(counts), on=errors if stdout else results)


def rescore(
    model: Model,
    file: Annotated[Path, Argument(metavar="PATH", help="A recogniser's n-best lists, or -.")],
    request: RescoreRequest,
    as_json: AsJson = False,
) -> None:
    """Choose the best of each list of a speech recogniser's hypotheses."""
    from cas.inference.opening import open_model
    from cas.inference.rescore.rescore import Rescoring
    from cas.inference.scoring import change_precision

    source, tune_on, out = _input(file), request.tune_on, request.out
    inputs = source or _STDIN, tune_on, request.refs, request.tune_refs
    with destination(out, as_json, *inputs) as sink, rereadable(source, False) as path:
        job = Rescoring(path, tune_on, request)
        if tune_on and path.samefile(tune_on):
            logging.getLogger("cas").warning("Tuned on the same lists, so the gain is overstated.")
        loaded = open_model(model, request.device, request.storage, request.keep_whitespace)
        change_precision(loaded, request.precision, (nbest.hyps[0].text for nbest in job.lists))
        with Display() as display:
            chosen, summary = job.run(loaded, display)
        for each in chosen:
            line = each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
            # A backslash escape is also how JSON writes a lone surrogate.
            sink.write(line.encode(errors="backslashreplace") + b"\n")
    show(summary, as_json, *drawing.rescored_lines(summary), on=results if out else errors)


def complete(
    model: Model, text: Text, options: Completing, loading: Loading, as_json: AsJson = False
) -> None:
    """Finish the word that is being typed, or after a space, offer the next."""
    offers = cas.load(model, **dict(loading)).complete(text, **dict(options))
    lines = (f"{each['probability']:6.1%}  {each['text']}" for each in offers)
    show(offers, as_json, *(line.replace("\n", "↵") for line in lines))


def predict(
    model: Model, text: Text, options: Predicting, loading: Loading, as_json: AsJson = False
) -> None:
    """List the likeliest next words. The text's last word is taken as whole."""
    words = cas.load(model, **dict(loading)).predict(text, **dict(options))
    show(words, as_json, *(f"{each['probability']:6.1%}  {each['word']}" for each in words))


def generate(
    model: Model, sampling: Sampling, loading: Loading, text: Text = "", as_json: AsJson = False
) -> None:
    """Continue a text by sampling."""
    whole = cas.load(model, **dict(loading)).generate(text, **dict(sampling))
    show({"text": whole}, as_json, whole)


def _input(file: Path | None) -> Path | None:
    """None for standard input."""
    if file is None and sys.stdin.isatty():
        raise InputError("Name a FILE or pipe one in. To type the lines, give - as the FILE.")
    return None if file == Path("-") else file


@contextmanager
def destination(out: Path | None, as_json: bool, *inputs: Path | None) -> Iterator[IO[bytes]]:
    """`out`, which is replaced only on success; else standard output, unless `--json` has that."""
    if out is None and not as_json:
        yield sys.stdout.buffer
        sys.stdout.flush()
    elif out is None or is_pipe(out):
        with (out or Path(os.devnull)).open("wb") as file:
            yield file
    else:
        check_packable(out)
        check_files([Output(out)], filter(None, inputs))
        with packed_file(out) as file:
            yield file
