"""`cas filter` and `cas rescore`."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from cas.cli import options
from cas.cli.files import STDIN, destination, input_path, input_patterns
from cas.cli.output import errors, print_json, results
from cas.errors import InputError

if TYPE_CHECKING:
    from cas.progress import Observer

app = Typer()

Out = Annotated[Path | None, Option(metavar="FILE", help="Write here, not to standard output.")]
SplitMetrics = Annotated[bool, Option("--json", help="Print only the figures, as one JSON value.")]


@app.command("filter")
def filter_rows(
    model: options.Model,
    file: Annotated[
        list[str] | None,
        Argument(
            metavar="[FILE]...",
            help="Files, folders and globs. By default, or as -, standard input.",
        ),
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="SHARE", help="As 20% or 0.2, or a band, as 10%-60%.")
    ] = None,
    threshold: Annotated[
        float | None,
        Option(
            help="The highest perplexity to keep. With --against, the highest ratio of the two."
        ),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Rank by cross-entropy difference from this.")
    ] = None,
    by: Annotated[
        Literal["word", "token", "byte"], Option(help="What perplexity is for.")
    ] = "word",
    keep_degenerate: Annotated[
        bool, Option("--keep-degenerate", help="Also rank repetition, <unk> and bare punctuation.")
    ] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Count broken rows, and go on.")] = False,
    score_field: Annotated[
        str | None, Option(metavar="NAME", help="Add each row's perplexity.")
    ] = None,
    field: options.Field = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    read_as: options.ReadAs = None,
    keep_whitespace: options.KeepWhitespace = False,
    out: Annotated[
        Path | None, Option(metavar="PATH", help="A file, or for several, a folder.")
    ] = None,
    rejects: Annotated[
        Path | None, Option(metavar="PATH", help="The same, for the other rows.")
    ] = None,
    precision: options.Precision = None,
    ray_address: options.RayAddress = None,
    device: options.Device = "auto",
    storage: options.Storage = None,
    as_json: SplitMetrics = False,
) -> None:
    """Keep the lines or rows with the lowest perplexity, unchanged and in their order."""
    from cas.data.reading.source import RowOptions
    from cas.data.records import noted
    from cas.inference.filtering import parse_cut
    from cas.records.studies import Hardware
    from cas.run.filtering import FilterJob, filter_files

    cut, reads_stdin = parse_cut(keep, threshold), "-" in (file or ["-"])
    if ray_address and reads_stdin:
        raise InputError("A cluster cannot read standard input: name files that every node sees.")
    reading = RowOptions(
        field=field, encoding=encoding, header=header, read_as=read_as, skip_bad=skip_bad
    )
    with input_patterns(file, field is not None) as patterns:
        job = FilterJob(
            patterns=patterns,
            reading=noted(reading),
            models=[model, against] if against else [model],
            cut=cut,
            by=by,
            keep_degenerate=keep_degenerate,
            keep_whitespace=keep_whitespace,
            precision=precision,
            score_field=score_field,
            out=out or (None if as_json else sys.stdout.buffer),
            rejects=rejects,
            other_inputs=[STDIN] if reads_stdin else [],
            hardware=Hardware(device=device, ray_address=ray_address),
            storage=storage,
        )
        with _progress(out is None and not as_json) as observer:
            counts = filter_files(job, observer)
    sys.stdout.flush()
    _show(counts, _kept_line(counts), out, as_json)


def _kept_line(figures: dict[str, Any]) -> str:
    kinds = {"blank": "without text", "degenerate": "degenerate", "bad": "broken"}
    dropped = ", ".join(f"{figures[key]:,} {kind}" for key, kind in kinds.items() if figures[key])
    files = f" in {figures['files']:,} files" * (figures["files"] > 1)
    worst = f", up to a threshold of {figures['threshold']:.5g}" if figures["kept"] else ""
    resumed = f" The scores of {figures['files_resumed']:,} came from an earlier run." * bool(
        figures["files_resumed"]
    )
    counts = f"{figures['kept']:,} of {figures['rows']:,} rows{files}"
    return f"Kept {counts}{f' ({dropped})' * bool(dropped)}{worst}.{resumed}"


@app.command()
def rescore(
    model: options.Model,
    file: Annotated[Path, Argument(metavar="PATH", help="A recogniser's n-best lists, or -.")],
    refs: Annotated[
        Path | None, Option(metavar="FILE", help="Their true text, as Kaldi's.")
    ] = None,
    tune_on: Annotated[
        Path | None, Option(metavar="PATH", help="Other lists, with references.")
    ] = None,
    tune_refs: Annotated[
        Path | None, Option(metavar="FILE", help="Those lists' true text.")
    ] = None,
    weight: Annotated[float | None, Option(help="Of the model, in place of --tune-on.")] = None,
    length_bonus: Annotated[float | None, Option(help="For each word, with --weight.")] = None,
    write: Annotated[
        Literal["jsonl", "nbest", "kaldi", "trn"], Option(help="nbest gives whole lists, reranked.")
    ] = "jsonl",
    beam_size: Annotated[int | None, Option(min=1, help="Of NeMo's lists.")] = None,
    acoustic_scale: Annotated[
        float | None, Option(help="Of Kaldi's costs: 0.1 by default.")
    ] = None,
    encoding: options.Encoding = None,
    keep_whitespace: options.KeepWhitespace = False,
    out: Out = None,
    precision: options.Precision = None,
    device: options.Device = "auto",
    storage: options.Storage = None,
    as_json: SplitMetrics = False,
) -> None:
    """Choose the best of each list of a speech recogniser's hypotheses."""
    from cas.data.records import rereadable
    from cas.inference.opening import open_model
    from cas.inference.rescore.lists import read_lists
    from cas.inference.rescore.rescore import Rescored, given_weights
    from cas.inference.rescore.rescore import rescore as run
    from cas.inference.scoring import round_on

    source, weights = input_path(file), given_weights(tune_on is not None, weight, length_bonus)
    read = partial(
        read_lists, encoding=encoding, beam_size=beam_size, acoustic_scale=acoustic_scale
    )
    with (
        destination(out, as_json, source or STDIN, tune_on, refs, tune_refs) as sink,
        rereadable(source, False) as path,
    ):
        tuning = weights or list(read(tune_on or (), for_tuning=True, refs=tune_refs))
        # A broken line should not wait for the tuning.
        deque(read(path, refs=refs), maxlen=0)
        if tune_on and path.samefile(tune_on):
            errors.print("Note: tuned on the same lists, so the result flatters.", style="yellow")
        loaded, numbers = open_model(model, device, storage, keep_whitespace), count()
        round_on(
            loaded, precision, (nbest.hyps[0].text for nbest in read(path, refs=refs, again=True))
        )

        def emit(done: Rescored) -> None:
            # A backslash escape is also how JSON writes a lone surrogate.
            sink.write(done.line(write, next(numbers)).encode(errors="backslashreplace") + b"\n")

        with _progress(out is None and not as_json) as observer:
            figures = run(loaded, read(path, refs=refs, again=True), tuning, emit, observer)
    _show(figures, _rescored_lines(figures), out, as_json)


def _rescored_lines(figures: dict[str, Any]) -> str:
    lines = [f"Tuning    {_rates(figures['tuning'])}"] if figures["tuning"] else []
    lines += [
        f"Weights   --weight {figures['weight']} --length-bonus {figures['length_bonus']}",
        f"Rescored  {figures['lists']:,} lists: {_rates(figures)}",
    ]
    if bounds := figures["wer_gain_interval"]:
        gain, low, high = (f"{100 * each:.2f}" for each in (figures["wer_gain"], *bounds))
        lines.append(f"Gain      {gain} points (95%: {low} to {high})")
    return "\n".join(lines)


def _rates(figures: dict[str, Any]) -> str:
    if not figures["reference_words"]:
        return "no references, so no error rate"
    kinds = ("before", "after", "oracle")
    return f"{figures['unit']} error rate " + ", ".join(
        f"{figures[f'wer_{k}']:.2%} {k}" for k in kinds
    )


@contextmanager
def _progress(prints_rows: bool) -> Iterator["Observer"]:
    """None where it would be drawn over the results."""
    from cas.progress import Observer

    if (prints_rows and sys.stdout.isatty()) or not errors.is_terminal:
        yield Observer()
        return
    from cas.cli.progress import Display

    with Display() as display:
        yield display


def _show(figures: dict[str, Any], text: str, out: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(figures)
    else:
        (results if out else errors).print(text, soft_wrap=True)
