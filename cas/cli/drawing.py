"""Architectures, plans and results as terminal text.

A gain is the share by which perplexity falls, so a positive one is always an improvement.
"""

from collections.abc import Iterable, Iterator
from itertools import starmap
from pathlib import Path

from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from cas.cli.output import errors
from cas.controller.budget import format_seconds
from cas.controller.planning.limits import format_serving
from cas.data.summary import Summary
from cas.records.metrics import ServingCost, perplexity
from cas.schemas.comparisons import Comparison, Spread
from cas.schemas.models import ArpaExport, Best, Converted, Evaluation, Metrics
from cas.schemas.plans import BasePlan, Plan
from cas.schemas.results import ErrorRates, Filtered, RescoreSummary
from cas.schemas.studies import Budget, Study, StudySummary, Trial
from cas_spaces.architecture import Architecture, cells, describe_start, train_flags

Row = tuple[str, str | Text]

_GLYPHS = {  # In UTF-8, in ASCII, the style, and the meaning.
    "embeddings": ("E", "E", "green", "trained embeddings"),
    "frozen embeddings": ("e", "e", "blue", "frozen embeddings"),
    "trained": ("■", "#", "green", "trained block"),
    "frozen": ("□", ".", "blue", "frozen block"),
    "lstm": ("L", "L", "bold magenta", "LSTM"),
    "gru": ("G", "G", "bold magenta", "GRU"),
}
_STATES = {"running": "cyan", "failed": "red", "pruned": "dim", "waiting": "dim"}
_READOUTS = (
    "The word after them is the readout: shift predicts from the last token's position, and query "
    "from a [MASK] after it. Then come any new head, adapter (lora:RANK), share of feed-forward "
    "units kept (ff) and precision."
)
_TERMS = (
    "A trial is one training run of one architecture. A move changes one thing, such as freezing "
    "a block or adding an RNN, and is kept if its trial beats a control of the same length. An "
    "epoch is one pass over the training text. Times and sizes are estimates for this machine."
)


def _glyph(cell: str) -> tuple[str, str]:
    fancy, plain, style, _ = _GLYPHS[cell]
    return fancy if errors.encoding.startswith("utf") else plain, style


def strip(architecture: Architecture) -> Text:
    more = f" {architecture.readout}"
    more += f" {architecture.head}" * (architecture.head != "pretrained")
    more += f" lora:{architecture.adapter}" * bool(architecture.adapter)
    more += f" ff {architecture.feed_forward:g}" * (architecture.feed_forward < 1)
    more += f" {architecture.precision}" * (architecture.precision != "float32")
    return Text.assemble(*map(_glyph, cells(architecture)), (more, "dim"))


def _width_rows(architecture: Architecture) -> Iterator[Row]:
    """A bar for each block, as high as its share of the most heads, and of the most units."""
    bars = "·▁▂▃▄▅▆▇█" if errors.encoding.startswith("utf") else ".12345678"
    for name, counts in zip(
        ("heads", "units"), zip(*architecture.widths, strict=True), strict=False
    ):
        drawn = "".join(bars[-(-8 * count // max(1, *counts))] for count in counts)
        yield "", Text.assemble(" ", (drawn, "green"), f" {name}, up to {max(counts):,} a block")


def _legend() -> Row:
    parts = (Text.assemble(_glyph(cell), " ", _GLYPHS[cell][-1]) for cell in _GLYPHS)
    return "Layers", Text.assemble(
        "From input to output: ", Text(", ").join(parts), f". {_READOUTS}"
    )


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.2f}" if value < 1e6 else f"{value:.2e}"


def _gain(nats: float) -> str:
    return f"{1 - perplexity(-nats):+.1%}"


def pairs(rows: Iterable[Row]) -> Table:
    """Labelled paragraphs, wrapped to the terminal."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True, min_width=8)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _line(label: str, value: str | Text) -> Text:
    """A labelled line that is never wrapped."""
    return Text.assemble((f"{label:<10}", "bold yellow" if label == "Warning" else "bold"), value)


def corpus_table(base: str, summary: Summary) -> Table:
    corpus = summary.corpus
    sizes = ", ".join(f"{words:,} {split}" for split, words in summary.words.items())
    layout = "one stream" if corpus.layout == "stream" else "separate documents"
    tokens = (
        f"{summary.pieces_per_word:.2f} tokens per {corpus.unit} for {Path(base).name}, "
        f"{summary.unknown_rate:.2%} unknown. {_lost(summary.losses)}"
    )
    overlap = f"Duplicates kept out of validation and test: {corpus.overlap_removed:,}"
    notes = [tokens, *[overlap] * bool(corpus.overlap_removed), *corpus.notes]
    heading = f"{corpus.name}, {layout}: {sizes} {corpus.unit}s"
    return pairs([("Corpus", heading), *(("", note) for note in notes)])


def _lost(losses: Iterable[str]) -> str:
    return f"The tokenizer loses {', '.join(losses) or 'nothing'}."


def plan_table(plan: Plan, explained: bool = False) -> Table:
    workers = f"{plan.workers} worker{'s' * (plan.workers > 1)} on {plan.device}"
    memory, disk = decimal(plan.memory_bytes), decimal(plan.disk_bytes)
    needs = f"A worker needs about {memory} of memory, and the checkpoints {disk} of disk."
    rows: list[Row] = [("Machine", f"{workers}. {needs}")]
    if plan.bases[1:]:
        rows.append(("Race", "Each gets a short run. If the first wins, it goes on as below."))
        rows += [("", describe_start(base.architecture)) for base in plan.bases]
    if plan.smaller:
        rows.append(("Front", "Smaller models are trained and scored too:"))
        rows += [("", describe_start(base.architecture)) for base in plan.smaller]
    rows += _base_rows(plan.bases[0], plan)
    return pairs([*rows, _legend(), *[("Terms", _TERMS)] * explained])


def _base_rows(base: BasePlan, plan: Plan) -> list[Row]:
    start, words = base.architecture, base.evaluation_words
    name = f"The first architecture is {Path(start.base).name} as "
    recipe = f", with learning rate {start.learning_rate:g} and dropout {start.dropout:g}."
    training = (
        f"The final run trains on about {base.tokens:,} tokens ({base.epochs:.2f} epochs) at "
        f"{base.tokens_per_second:,.0f} tokens/s, in steps of {base.batch_tokens:,} tokens."
    )
    scoring = (
        f"Text is read in windows of {base.window} tokens, which start every {base.stride}. Trials "
        f"are compared on up to {plan.sample_words:,} validation words. The winner is scored on "
        f"{f'{words:,} words each' if words else 'the whole'} of the validation and test splits."
    )
    first = Text.assemble(name, strip(start), recipe)
    return [("Start", first), ("Search", base.search), ("Training", training), ("Scoring", scoring)]


def trial_line(trial: Trial) -> Text:
    latest = trial.word_perplexity or (trial.curve[-1].word_perplexity if trial.curve else None)
    gain = trial.verdict and trial.verdict.measured
    return Text.assemble(
        f"{trial.number:>4}  ",
        (f"{trial.state if trial.has_run else 'not run':<9}", _STATES.get(trial.state, "")),
        f"{number(None if trial.state == 'failed' else latest):>9} ",
        (f"{format_seconds(trial.device_seconds):>7}  ", "dim"),
        strip(trial.architecture),
        f"  {trial.move}",
        "" if trial.measure is None else f", measure {trial.measure:.4g}",
        f", gain {_gain(gain.mean)} over trial {trial.control}" if gain else "",
        " (kept)" if gain and trial.verdict and trial.verdict.kept else "",
        (f"  {trial.error}" if trial.error else "", "red"),
    )


def trial_lines(study: Study) -> list[Table | Text]:
    trials = sorted(study.trials + study.waiting, key=lambda trial: trial.number)
    heading = Text("Trial State   Perplexity    Time  Layers and move", "bold")
    error = [_line("Error", study.error)] if study.error else []
    return [pairs([_legend()]), heading, *map(trial_line, trials), *error]


def _metrics(metrics: Metrics, unit: str) -> str:
    amount = f"{metrics.bytes:,} characters" if unit == "byte" else f"{metrics.words:,} {unit}s"
    scored = f"on all {amount}" if metrics.complete else f"on {amount}, a part of the split"
    if unit == "byte":
        return f"{metrics.bits_per_byte:.4f} bits per character {scored}"
    bounds = metrics.word_perplexity_interval
    interval = " (95%: {} to {})".format(*map(number, bounds)) if bounds else ""
    return (
        f"{unit} perplexity {number(metrics.word_perplexity)}{interval} {scored}; "
        f"per token {number(metrics.token_perplexity)}; {metrics.bits_per_byte:.3f} bits per byte"
    )


def _headline(metrics: Metrics, unit: str) -> str:
    return f"{metrics.bits_per_byte:.4f}" if unit == "byte" else number(metrics.word_perplexity)


def _cost(model: Best | Converted | Trial) -> str:
    return format_serving(
        ServingCost(latency_seconds=model.latency_seconds, size_bytes=model.size_bytes)
    )


def _model_rows(model: Best | Converted, unit: str) -> Iterator[Row]:
    if isinstance(model, Best):
        yield "Model", strip(model.architecture)
        yield from _width_rows(model.architecture)
        yield "", train_flags(model.architecture)
        yield "Valid", _metrics(model.valid, unit)
        if model.test:
            yield "Test", _metrics(model.test, unit)
        if model.blend:
            alone = ", ".join(f"{_headline(m, unit)} {split}" for split, m in model.network if m)
            yield "Blend", f"with {' and '.join(model.blend)}; the network alone gives {alone}"
        if model.measure is not None:
            yield "Measure", f"{model.measure:.4g}, by --select, where lower is better"
        if old := model.old_text:
            change = f"{_headline(old.before, unit)} before, {_headline(old.after, unit)} now"
            yield "Old text", f"{change}, on {old.after.words:,} {unit}s"
    if model.size_bytes:
        yield (
            "Cost",
            _cost(model) + " (latency: 32 tokens, one thread)" * bool(model.latency_seconds),
        )


def saved_lines(model: Converted | ArpaExport) -> list[Text]:
    if isinstance(model, ArpaExport):
        test, size = model.test, format_serving(ServingCost(size_bytes=model.size_bytes))
        return [
            _line("Test", f"{model.unit} perplexity {test.word_perplexity:.2f} on {test.words:,}"),
            _line("", f"{test.excluding_unknown:.2f} in KenLM, without {test.unknown:,} unknown"),
            _line("Cost", f"{sum(model.ngrams):,} n-grams, and {size}"),
            Text(f"Saved in {model.out}, in the arpa format"),
        ]
    rows = list(_model_rows(model, model.unit))
    if change := model.change:
        before, after = (_headline(each, model.unit) for each in (change.before, change.after))
        gain = 1 - change.after.word_perplexity / change.before.word_perplexity
        where = f"on {change.after.words:,} {model.unit}s of {change.text}"
        rows.append(("Change", f"from {before} to {after} (gain {gain:+.2%}), {where}"))
    rows += [("Warning", warning) for warning in model.warnings]
    saved = Text(f"Saved in {model.out}, in the {model.format} format and in {model.precision}")
    return [*starmap(_line, rows), saved]


def _spending(budget: Budget) -> str:
    return f"{format_seconds(budget.spent_seconds)} of {format_seconds(budget.total_seconds)}"


def study_lines(study: Study) -> list[Text]:
    trials = f"{len(study.trials)} trial{'s' * (len(study.trials) != 1)}"
    rows: list[Row] = [
        ("Study", f"{study.study}: {study.state}, {trials}, {_spending(study.budget)}")
    ]
    if best := study.best:
        rows.append(("Winner" if study.state == "finished" else "Best", f"trial {best.trial}"))
        rows += _model_rows(best, study.unit or "word")
    # Trials are scored on a sample, so these show how their perplexities lead to the winner's.
    steps = [step for step in study.gains if step.word_perplexity and best and best.test]
    for index, step in enumerate(steps):
        gain = "" if step.gain is None else f"gain {step.gain:+.1%}"
        line = f"{step.label:<20}{number(step.word_perplexity):>10}  {gain:<12}"
        rows.append(("" if index else "Steps", f"{line}on {step.words:,} validation {study.unit}s"))
    if best and study.out:
        rows.append(("Export", str(study.out)))
    for index, model in enumerate(study.front_models if study.limits else ()):
        figure = _headline(model.valid, study.unit or "word")
        point = f"trial {model.trial}: {figure} at {_cost(model)}"
        trained = f", after {model.tokens_trained:,} tokens" if model.tokens_trained else ""
        rows += [("" if index else "Front", point + trained), *_width_rows(model.architecture)]
    return list(starmap(_line, rows + [("Warning", warning) for warning in study.warnings]))


def studies_table(studies: list[StudySummary]) -> Table:
    table = Table("Study", "State", "Budget", "Perplexity", "Best", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for study in studies:
        best = study.best
        scored = (number(best.valid.word_perplexity), strip(best.architecture)) if best else "-"
        table.add_row(study.study, study.state, _spending(study.budget), *scored)
    return table


def comparison_lines(compared: Comparison) -> list[Table | Text]:
    titles = "Study", "Split", "Seeds", "Perplexity", "Range", "Gain (95%)"
    table = Table(*titles, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for group in compared.groups:
        valid = _spread_cells(group.valid) if group.valid else [group.studies[0].state]
        table.add_row(group.name, "valid", *valid)
        if group.test:
            table.add_row("", "test", *_spread_cells(group.test))
    key = f"A gain is the fall in perplexity from {compared.groups[0].name}, on the same passages."
    answers = (Text(group.answer) for group in compared.groups[1:] or compared.groups)
    return [*answers, table, *[Text(key, "dim")] * bool(compared.groups[1:])]


def _spread_cells(spread: Spread) -> list[str]:
    span = f"{number(spread.low)} to {number(spread.high)}" * (spread.seeds > 1)
    found = spread.gain
    gain = f"{_gain(found.mean)} ({_gain(found.low)} to {_gain(found.high)})" if found else ""
    return [str(spread.seeds), number(spread.mean) + " (part)" * (not spread.complete), span, gain]


def evaluation_lines(result: Evaluation) -> list[str]:
    read, adapted = result.protocol, result.adapted
    return [
        f"{result.data} ({result.split}): {_metrics(result, read.unit)}",
        *([f"With dynamic evaluation: {_metrics(adapted, read.unit)}"] if adapted else []),
        f"Window {read.window}, stride {read.stride}, memory {read.memory}. {_lost(read.lossy)}",
    ]


def filtered_line(counts: Filtered) -> str:
    kinds = {"without text": counts.blank, "degenerate": counts.degenerate, "broken": counts.bad}
    dropped = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    line = f"Kept {counts.kept:,} of {counts.rows:,} rows"
    line += f" in {counts.files:,} files" * (counts.files > 1) + f" ({dropped})" * bool(dropped)
    line += f", up to a threshold of {counts.threshold:.5g}." if counts.kept else "."
    resumed = f" The scores of {counts.files_resumed:,} came from an earlier run."
    return line + resumed * bool(counts.files_resumed)


def rescored_lines(summary: RescoreSummary) -> Iterator[Text]:
    if summary.tuning:
        yield _line("Tuning", _rates(summary.tuning))
    yield _line("Weights", f"--weight {summary.weight} --length-bonus {summary.length_bonus}")
    yield _line("Rescored", f"{summary.lists:,} lists: {_rates(summary)}")
    if bounds := summary.wer_gain_interval:
        points = (100 * each for each in (summary.wer_gain or 0, *bounds))
        yield _line("Gain", "{:+.2f} points (95%: {:+.2f} to {:+.2f})".format(*points))


def _rates(rates: ErrorRates) -> str:
    if not rates.reference_words:
        return "no references, so no error rate"
    return (
        f"{rates.unit} error rate {rates.wer_before:.2%} before, {rates.wer_after:.2%} after, "
        f"{rates.wer_oracle:.2%} oracle"
    )
