"""Architectures, plans and results as terminal text."""

from collections.abc import Iterable
from pathlib import Path

from rich.table import Table
from rich.text import Text

from cas.cli.output import errors
from cas.controller.budget import format_seconds
from cas.controller.planning.limits import format_serving
from cas.data.summary import Summary
from cas.records.metrics import ServingCost, perplexity
from cas.schemas.comparisons import Comparison, Spread
from cas.schemas.models import Best, Converted, Evaluation, Metrics
from cas.schemas.plans import BasePlan, Plan
from cas.schemas.studies import Budget, Study, StudySummary, Trial
from cas_spaces.architecture import Architecture, cells, train_flags

_GLYPHS = {
    "embeddings": ("E", "E", "green"),
    "frozen embeddings": ("e", "e", "blue"),
    "trained": ("■", "#", "green"),
    "frozen": ("□", ".", "blue"),
    "lstm": ("L", "L", "bold magenta"),
    "gru": ("G", "G", "bold magenta"),
}
_STATES = {"running": "cyan", "failed": "red", "pruned": "dim", "waiting": "dim"}


def _glyph(cell: str) -> tuple[str, str]:
    fancy, plain, style = _GLYPHS[cell]
    return fancy if errors.encoding.startswith("utf") else plain, style


def strip(architecture: Architecture) -> Text:
    head = "" if architecture.head == "pretrained" else f" {architecture.head}"
    head += f" lora:{architecture.adapter}" if architecture.adapter else ""
    head += f" ff {architecture.feed_forward:g}" * (architecture.feed_forward < 1)
    head += f" {architecture.precision}" * (architecture.precision != "float32")
    return Text.assemble(
        *map(_glyph, cells(architecture)), (f" {architecture.readout}{head}", "dim")
    )


def legend() -> Text:
    parts = (part for cell in _GLYPHS for part in (_glyph(cell), (f" {_named(cell)}, ", "dim")))
    readouts = (
        "from input to output. The shift readout predicts from the last token, and the query "
        "readout from a [MASK] after it."
    )
    return Text.assemble(*parts, (readouts, "dim"))


def _named(cell: str) -> str:
    return {"trained": "trained block", "frozen": "frozen block"}.get(cell) or (
        cell if "embeddings" in cell else cell.upper()
    )


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.2f}" if value < 1e6 else f"{value:.2e}"


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(1, count / 1e6):.0f} MB"


def _pairs(rows: Iterable[tuple[str, str | Text]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def trial_line(trial: Trial) -> Text:
    curve = trial.curve
    latest = trial.word_perplexity or (curve[-1].word_perplexity if curve else None)
    kept = " *" if trial.verdict and trial.verdict.kept else ""
    return Text.assemble(
        f"{trial.number:>4}  ",
        (f"{trial.state if trial.has_run else 'not run':<9}", _STATES.get(trial.state, "")),
        f"{number(None if trial.state == 'failed' else latest):>9} ",
        (f"{format_seconds(trial.device_seconds):>7}  ", "dim"),
        strip(trial.architecture),
        f"  {trial.move}{kept}",
        (f"  {trial.error}" if trial.error else "", "red"),
    )


def choice_table(reason: str) -> Table:
    return _pairs([("Base    ", Text(reason))])


def corpus_table(base: str, summary: Summary) -> Table:
    sizes = ", ".join(f"{words:,} {split}" for split, words in summary.words.items())
    layout = "one stream" if summary.layout == "stream" else "separate documents"
    pieces = (
        f"{summary.pieces_per_word:.2f} pieces per {summary.unit} for {Path(base).name}, "
        f"{summary.unknown_rate:.2%} unknown, loses {', '.join(summary.losses) or 'nothing'}"
    )
    overlap = f"Duplicates kept out of validation and test: {summary.overlap_removed:,}"
    return _pairs(
        [
            ("Corpus  ", f"{summary.name}, {layout}: {sizes} {summary.unit}s"),
            ("", pieces),
            *([("", overlap)] if summary.overlap_removed else []),
            *(("", note) for note in summary.notes),
        ]
    )


def plan_table(plan: Plan) -> Table:
    workers = f"{plan.workers} worker{'s' * (plan.workers > 1)} on {plan.device}"
    needs = f"{_size(plan.memory_bytes)} of memory each, {_size(plan.disk_bytes)} of disk"
    rows: list[tuple[str, str | Text]] = [("Plan", f"{workers}; about {needs}")]
    if len(plan.bases) > 1:
        rows.append(("Race", "A short run for each base. The best goes on as follows."))
    for base in plan.bases:
        rows += _base_rows(base, plan)
    return _pairs([*rows, ("Key", legend())])


def _base_rows(base: BasePlan, plan: Plan) -> list[tuple[str, str | Text]]:
    start, words = base.architecture, base.evaluation_words
    recipe = f"learning rate {start.learning_rate:g}, dropout {start.dropout:g}"
    training = (
        f"About {base.tokens:,} tokens ({base.epochs:.2f} epochs) at "
        f"{base.tokens_per_second:,.0f} tokens/s, in batches of {base.batch_tokens:,}."
    )
    scored = f"{words:,} words of each held-out split" if words else "both held-out splits, whole"
    scoring = (
        f"Windows of {base.window} tokens, one every {base.stride}. Trials are compared on up to "
        f"{plan.sample_words:,} validation words. The winner is scored on {scored}."
    )
    return [
        ("Start", Text.assemble(f"{Path(start.base).name}  ", strip(start), f"  {recipe}")),
        ("Search", base.search),
        ("Training", training),
        ("Scoring", scoring),
    ]


def figures(metrics: Metrics, unit: str) -> str:
    count = metrics.bytes if unit == "byte" else metrics.words
    amount = f"{count:,} {'character' if unit == 'byte' else unit}s"
    scored = f"on all {amount}" if metrics.complete else f"on {amount}, a part of the split"
    if unit == "byte":
        return f"{metrics.bits_per_byte:.4f} bits per character {scored}"
    bounds = metrics.word_perplexity_interval
    interval = " (95%: {} to {})".format(*map(number, bounds)) if bounds else ""
    return (
        f"{unit} perplexity {number(metrics.word_perplexity)}{interval} {scored}; "
        f"per token {number(metrics.token_perplexity)}; {metrics.bits_per_byte:.3f} bits per byte"
    )


def _labelled(label: str, value: str | Text, style: str = "bold") -> Text:
    return Text.assemble((f"{label:<8}", style), value)


def model_lines(model: Best, unit: str) -> list[Text]:
    lines = [
        _labelled("Model", strip(model.architecture)),
        _labelled("", train_flags(model.architecture)),
        _labelled("Valid", figures(model.valid, unit)),
        *([_labelled("Test", figures(model.test, unit))] if model.test else []),
    ]
    if model.blend:
        scored = {"valid": model.network.valid, "test": model.network.test}
        alone = ", ".join(f"{_headline(m, unit)} {split}" for split, m in scored.items() if m)
        parts = " and ".join(model.blend)
        lines.append(_labelled("Blend", f"with {parts}; the network alone gives {alone}"))
    if model.size_bytes:
        lines.append(_serving_line(model))
    if old := model.old_text:
        change = f"{_headline(old.before, unit)} before, {_headline(old.after, unit)} now"
        lines.append(_labelled("Old", f"{change}, on {old.after.words:,} {unit}s of the old text"))
    return lines


def _serving_line(model: Best | Converted) -> Text:
    latency = format_serving(ServingCost(latency_seconds=model.latency_seconds))
    size = format_serving(ServingCost(size_bytes=model.size_bytes))
    return _labelled(
        "ServingCost", size + f"; {latency} for 32 tokens on one thread" * bool(latency)
    )


def _front_lines(study: Study) -> list[Text]:
    if not (study.limits.latency_seconds or study.limits.size_bytes):
        return []
    points = [trial for n in study.front for trial in study.trials if trial.number == n]
    return [
        _labelled(
            "" if index else "Front",
            f"trial {trial.number}: {number(trial.word_perplexity)} at "
            + format_serving(
                ServingCost(latency_seconds=trial.latency_seconds, size_bytes=trial.size_bytes)
            ),
        )
        for index, trial in enumerate(points)
    ]


def _headline(metrics: Metrics, unit: str) -> str:
    return f"{metrics.bits_per_byte:.4f}" if unit == "byte" else number(metrics.word_perplexity)


def _warning_lines(warnings: Iterable[str]) -> list[Text]:
    return [_labelled("Warning", warning, "bold yellow") for warning in warnings]


def saved_lines(model: Converted) -> list[Text]:
    lines = model_lines(model, model.unit) if isinstance(model, Best) else [_serving_line(model)]
    if change := model.change:
        before, after = (_headline(each, model.unit) for each in (change.before, change.after))
        share = change.after.word_perplexity / change.before.word_perplexity - 1
        where = f"on {change.after.words:,} {model.unit}s of {change.text}"
        lines.append(_labelled("Change", f"from {before} to {after} ({share:+.2%}), {where}"))
    saved = Text(f"Saved in {model.out}, in the {model.format} format and in {model.precision}")
    return [*lines, *_warning_lines(model.warnings), saved]


def evaluation_lines(result: Evaluation) -> list[str]:
    read, adapted = result.protocol, result.adapted
    return [
        f"{result.data} ({result.split}): {figures(result, read.unit)}",
        *([f"with dynamic evaluation: {figures(adapted, read.unit)}"] if adapted else []),
        f"window {read.window}, stride {read.stride}, memory {read.memory}; "
        f"the tokenizer loses {', '.join(read.lossy) or 'nothing'}",
    ]


def spending(budget: Budget) -> str:
    return f"{format_seconds(budget.spent_seconds)} of {format_seconds(budget.total_seconds)}"


def study_lines(study: Study) -> list[Text]:
    count, best = len(study.trials), study.best
    trials = _counted(count, "trial")
    headline = f"{study.study}: {study.state}, {trials}, {spending(study.budget)}"
    lines = [_labelled("Study", headline)]
    if best:
        label = "Winner" if study.state == "finished" else "Best"
        lines += [_labelled(label, f"trial {best.trial}"), *model_lines(best, study.unit or "word")]
    if best and best.test:
        lines += _step_lines(study)
    if best and study.out:
        lines.append(_labelled("Export", str(study.out)))
    return lines + _front_lines(study) + _warning_lines(study.warnings)


def _step_lines(study: Study) -> list[Text]:
    """Trials' own figures are for a sample, so these show how they lead to the winner's."""
    lines: list[Text] = []
    for step in (each for each in study.gains if each.word_perplexity):
        change = "" if step.gain is None else f"{-step.gain:+.1%}"
        figure = f"{step.label:<18}{number(step.word_perplexity):>10}{change:>8}"
        where = f"  on {step.words:,} validation {study.unit}s"
        lines.append(_labelled("" if lines else "Steps", Text.assemble(figure, (where, "dim"))))
    return lines


def comparison_lines(compared: Comparison) -> list[Table | Text]:
    table = Table(
        "Study", "Split", "Seeds", "Perplexity", "Range", "Gain (95%)", box=None, pad_edge=False
    )
    table.columns[0].overflow = "fold"
    notes = []
    for group in compared.groups:
        name = Text(group.name + " *" * bool(group.incomparable))
        for split, spread in (("valid", group.valid), ("test", group.test)):
            if spread or split == "valid":
                cells = _spread_cells(spread) if spread else [group.studies[0].state]
                table.add_row(name if split == "valid" else "", split, *cells)
        if group.incomparable:
            notes.append(Text(f"* {group.name} cannot be compared. {group.incomparable}", "yellow"))
    if compared.groups[1:]:
        notes.append(
            Text(
                f"Gains are over {compared.groups[0].name}, where both scored the same passages.",
                "dim",
            )
        )
    return [table, *notes]


def _spread_cells(spread: Spread) -> list[str]:
    span = f"{number(spread.low)} to {number(spread.high)}" * (spread.seeds > 1)
    gain = ""
    if found := spread.gain:
        shares = (1 - perplexity(-nats) for nats in (found.mean, found.low, found.high))
        gain = "{:+.1%} ({:+.1%} to {:+.1%})".format(*shares)
    return [str(spread.seeds), number(spread.mean) + " (part)" * (not spread.complete), span, gain]


def studies_table(studies: list[StudySummary]) -> Table:
    table = Table("Study", "State", "Budget", "Perplexity", "Best", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for study in studies:
        best = study.best
        table.add_row(
            Text(study.study),
            study.state,
            spending(study.budget),
            number(best.valid.word_perplexity if best else None),
            strip(best.architecture) if best else "",
        )
    return table


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
