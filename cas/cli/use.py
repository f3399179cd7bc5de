"""`cas eval`, `cas export`, `cas score`, `cas predict`, `cas complete` and `cas generate`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option, Typer

import cas
from cas.cli import options
from cas.cli.files import Lines, input_path
from cas.cli.output import print_json, results, show
from cas_spaces.coordinates.target import Format

app = Typer()


@app.command("eval", **options.TAKES_PATHS)
def evaluate(
    context: Context,
    model: options.Model,
    data: options.Data = None,
    field: options.Field = None,
    unit: options.Unit = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    read_as: options.ReadAs = None,
    keep_whitespace: options.KeepWhitespace = False,
    split: Annotated[
        Literal["valid", "test"] | None,
        Option(help="By default: valid where the data has splits of its own, else all of it."),
    ] = None,
    window: Annotated[int | None, Option(help="Tokens read at a time.")] = None,
    stride: Annotated[int | None, Option(help="Tokens from one window to the next.")] = None,
    memory: Annotated[
        int | None, Option(help="Tokens of memory, for Transformer-XL and XLNet.")
    ] = None,
    adapt: Annotated[
        bool, Option("--adapt", help="Also score with a copy that learns from the text as it goes.")
    ] = False,
    precision: options.Precision = None,
    device: options.Device = "auto",
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure a model's perplexity on a corpus or a file."""
    from cas.data.sources import DataSpec

    paths = tuple(options.data_paths(context, data))
    spec = DataSpec(
        paths=paths,
        field=field,
        unit=unit,
        encoding=encoding,
        header=header,
        read_as=read_as,
        keep_whitespace=keep_whitespace,
    )
    from cas.cli.drawing import evaluation_lines
    from cas.cli.progress import Display
    from cas.inference.evaluation import evaluate_model
    from cas.inference.opening import open_model

    with Display() as display:
        result = evaluate_model(
            lambda: open_model(model, device, storage),
            spec,
            display,
            split=split,
            window=window,
            stride=stride,
            memory=memory,
            adapt=adapt,
            precision=precision,
        )
    show(result, as_json, *evaluation_lines(result))


@app.command()
def export(
    study: Annotated[str, Argument(metavar="MODEL", help="An exported folder, or a study.")],
    out: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[Format | None, Option(help="By default, its --target.")] = None,
    precision: options.Precision = None,
    blend: Annotated[
        Literal["auto", "none"],
        Option(help="none leaves out the blend, and so the phrases of the training text in it."),
    ] = "auto",
    trial: Annotated[int | None, Option(help="One on the front, in place of the best.")] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="NAME|PATH", help="Text to measure any change on, if not the study's own."),
    ] = None,
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model as a folder that stands alone: for CAS, transformers or ONNX Runtime."""
    given = locals() | {"model": study, "data": data or ()}
    from cas.cli.drawing import saved_lines
    from cas.exporting.writing import export_model
    from cas.schemas.requests import ExportRequest

    model = export_model(ExportRequest.among(given), storage)
    show(model, as_json, *saved_lines(model))


@app.command()
def score(
    model: options.Model,
    file: Lines = None,
    field: options.Field = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    read_as: options.ReadAs = None,
    keep_whitespace: options.KeepWhitespace = False,
    context_field: Annotated[
        str | None, Option(help="What is read first, and not charged for.")
    ] = None,
    id_field: Annotated[str | None, Option(help="Given back with each score, as its id.")] = None,
    per_word: Annotated[bool, Option("--per-word", help="Add each word's share.")] = False,
    precision: options.Precision = None,
    device: options.Device = "auto",
    storage: options.Storage = None,
) -> None:
    """Print the log-probability of each line or row, as JSON Lines."""
    from cas.data.reading.source import RowOptions
    from cas.data.records import bursts

    others = {kind: name for kind, name in (("id", id_field), ("context", context_field)) if name}
    reading = RowOptions(
        field=field,
        encoding=encoding,
        header=header,
        read_as=read_as,
        others=tuple(others.values()),
    )
    runs = bursts(input_path(file), reading)
    from cas.inference.opening import open_model
    from cas.inference.scoring import score_rows

    loaded = open_model(model, device, storage, keep_whitespace)
    for rows in runs:
        for each in score_rows(loaded, rows, list(others), per_word, precision):
            print_json(each)


@app.command()
def complete(
    model: options.Model,
    text: Annotated[str, Argument(metavar="TEXT", help="What has been typed so far.")],
    count: Annotated[int, Option(help="How many to offer.")] = 5,
    max_words: Annotated[int, Option(help="Offer phrases of up to this many words.")] = 1,
    device: options.Device = "auto",
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """Finish the word that is being typed, or after a space, offer the next."""
    offers = cas.load(model, device=device, storage=storage).complete(text, count, max_words)
    _show_offers(offers, "text", as_json)


def _show_offers(offers: list[dict[str, Any]], key: str, as_json: bool) -> None:
    if as_json:
        print_json(offers)
        return
    for each in offers:
        results.print(f"{each['probability']:6.1%}  {each[key]}", soft_wrap=True)


@app.command()
def predict(
    model: options.Model,
    text: Annotated[str, Argument(metavar="TEXT", help="Its last word is taken as whole.")],
    count: Annotated[int, Option(help="How many words to list.")] = 5,
    device: options.Device = "auto",
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """List the likeliest next words."""
    words = cas.load(model, device=device, storage=storage).predict(text, count)
    _show_offers(words, "word", as_json)


@app.command()
def generate(
    model: options.Model,
    text: Annotated[str, Argument(metavar="[TEXT]", help="The start of a line.")] = "",
    max_tokens: Annotated[int, Option(help="Stop here, if no end mark comes first.")] = 100,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 1.0,
    top_p: Annotated[float, Option(help="Draw from this much of the probability.")] = 0.95,
    seed: Annotated[int, Option(help="The same seed gives the same text.")] = 0,
    device: options.Device = "auto",
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """Continue a text by sampling."""
    whole = cas.load(model, device=device, storage=storage).generate(
        text, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed
    )
    if as_json:
        print_json({"text": whole})
    else:
        results.print(whole, soft_wrap=True)
