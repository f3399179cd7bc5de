"""The README.md of an exported model."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from cas.export.folder import parameter_count
from cas.model.model import Loaded
from cas.pretrained.base import Base
from cas.records import Best, Change, Metrics, Study
from cas_spaces.architecture import in_words, train_flags
from cas_spaces.coordinates.target import Format

_CARD = """\
---
library_name: {library}
pipeline_tag: text-generation
---

# A left-to-right language model

Made with CAS (the `cas-lm` package). The licences of the base and of the data still apply.
{notices}
## Data and architecture

| | |
|---|---|
{facts}

To train the same architecture on your own text:

    cas train {flags} --data FILE --budget 10min --out DIR

## Figures

| Split | Scored | Perplexity per {unit} | Per token | Bits per byte |
|---|---|---|---|---|
{figures}

Measured with window {window}, stride {stride} and memory {memory}. Counts include one end mark for
each line or row. The validation text steered training, and the test text did not.

## Use

{use}"""
_USE = {
    "cas": """\
    cas score THIS_FOLDER lines.txt

```python
import cas

model = cas.load("THIS_FOLDER")
model.score(["a sentence to score"])
model.predict("the next")
```

After `import cas.hf`, transformers' `AutoModelForCausalLM` and `AutoTokenizer` load it too.
""",
    "transformers": """\
```python
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

model = AutoModelForCausalLM.from_pretrained("THIS_FOLDER")
tokenizer = PreTrainedTokenizerFast.from_pretrained("THIS_FOLDER")
text = tokenizer("a sentence to score", add_special_tokens=False).input_ids
ids = torch.tensor([[tokenizer.bos_token_id, *text, tokenizer.eos_token_id]])
logprob = -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
print(logprob)
```

Open each text with `bos_token`, as here. The model was trained on at most {window} tokens at a
time.{spacing}
""",
    "onnx": """\
```python
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

session = onnxruntime.InferenceSession("THIS_FOLDER/model.onnx")
tokenizer = Tokenizer.from_file("THIS_FOLDER/tokenizer.json")
ids = np.array([[*tokenizer.encode("a sentence to score").ids, {end}]], np.int64)
(log_probs,) = session.run(["log_probs"], {{"input_ids": ids[:, :-1]}})
logprob = np.take_along_axis(log_probs, ids[:, 1:, None], -1).sum()
print(logprob)
```

`input_ids` is [batch, length], and `log_probs` [batch, length, vocabulary], for the token after
each input. Pad a batch on the right, with any id. {end} is the end mark.{spacing}
""",
}
_SPACING = " Give it single spaces between words."
_CHANGED = "In this export"
_HOLDS_TEXT = (
    "This model holds phrases of its training text: anyone can read them from the n-gram tables of "
    "its blend. If that text is private, so is the model. `--blend none` leaves them out."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Facts:
    """What is known of an export, besides the model itself."""

    format: Format
    base: Base | None
    study: Study | None
    best: Best | None
    warnings: tuple[str, ...]
    change: Change | None = None
    changes: tuple[str, ...] = ()
    """What `change` is the effect of."""
    earlier_card: str = ""
    """That of the export which this is made from. Without a study, nothing else has its figures."""


def model_card(loaded: Loaded, facts: Facts, latency_seconds: float) -> str:
    spec, conventions, blend = loaded.model.spec, loaded.lexicon.conventions, loaded.model.blend
    keeps = conventions.verbatim and conventions.unit != "byte"
    notices = [_one_line(warning) for warning in facts.warnings]
    outdated = (_HOLDS_TEXT, _CHANGED) if facts.change else _HOLDS_TEXT
    earlier = re.findall(r"^\*\*(.+)\*\*$", facts.earlier_card, re.M)
    notices += [each for each in earlier if not each.startswith(outdated)]
    notices += [_HOLDS_TEXT] * (blend is not None and "ngrams" in blend.parts)
    if facts.change:
        notices.append(
            f"{_CHANGED} {', and '.join(facts.changes)}. Its figures are its own, on "
            f"{facts.change.text}."
        )
    rows = _facts(loaded, facts)
    rows.append(("Latency", f"{1e3 * latency_seconds:.3g} ms for 32 tokens, on one CPU thread"))
    architecture = facts.best.architecture if facts.best else spec.architecture
    spacing = "" if conventions.verbatim else _SPACING
    return _CARD.format(
        library=facts.format,
        facts="\n".join(f"| {name} | {value} |" for name, value in rows),
        notices="".join(f"\n**{notice}**\n" for notice in notices),
        flags=_one_line(train_flags(architecture)) + " --keep-whitespace" * keeps,
        unit=conventions.unit,
        figures=_figure_rows(facts, conventions.unit),
        window=spec.window,
        stride=spec.stride,
        memory=spec.architecture.memory,
        use=_USE[facts.format].format(window=spec.window, end=conventions.end_id, spacing=spacing),
    )


def _figure_rows(facts: Facts, unit: str) -> str:
    earlier = re.search(r"^(?:\|---){5}\|\n(.+?)\n\n", facts.earlier_card, re.M | re.S)
    if earlier and not facts.change:
        return earlier[1]
    return "\n".join(_figures(*each, unit) for each in _splits(facts).items())


def _splits(facts: Facts) -> dict[str, Metrics | None]:
    if change := facts.change:
        return {"This export": change.after, "The model that it was made from": change.before}
    if not (best := facts.best):
        return {"Validation": None}
    splits = {"Validation": best.valid, "Test": best.test}
    if best.blend:
        network = best.blend.network
        splits |= {"Validation, network alone": network.valid, "Test, network alone": network.test}
    if old := best.old_text:
        splits |= {"Old text, before": old.before, "Old text, now": old.after}
    return splits


def _facts(loaded: Loaded, facts: Facts) -> list[tuple[str, str]]:
    model, best, origin = loaded.model, facts.best, ""
    architecture = best.architecture if best else model.spec.architecture
    architecture = replace(architecture, precision=model.spec.architecture.precision)
    name = (
        Path(architecture.base).name if Path(architecture.base).is_absolute() else architecture.base
    )
    if facts.base and not facts.base.manifest.pretrained:
        origin = ", from random weights"
    elif facts.base and (revision := facts.base.manifest.revision):
        origin = f" at revision {_literal(revision)}"
    return [
        *([("Data", _literal(facts.study.settings.corpus))] if facts.study else []),
        *re.findall(r"^\| (Data) \| (.+) \|$", facts.earlier_card, re.M),
        ("Base", _literal(name) + origin),
        ("Family", f"{model.spec.config['model_type']}, {architecture.depth} blocks"),
        *((title, f"`{value}`") for title, value in in_words(architecture).items()),
        ("Parameters", f"{parameter_count(model):,}"),
        *(
            [("Tokens trained on", f"{best.tokens_trained:,}")]
            if best and best.tokens_trained
            else []
        ),
        ("Blend", " and ".join(model.blend.parts) if model.blend else "none"),
        (
            "White space",
            "modelled" if loaded.lexicon.conventions.verbatim else "counts as one space",
        ),
        ("The tokenizer loses", ", ".join(loaded.lexicon.losses) or "nothing"),
    ]


def _figures(split: str, metrics: Metrics | None, unit: str) -> str:
    if metrics is None:
        return f"| {split} | not scored | | | |"
    part = " (the whole split)" if metrics.complete else " (a part of the split)"
    bounds = metrics.word_perplexity_interval
    interval = " (95%: {:.1f} to {:.1f})".format(*bounds) if bounds else ""
    return (
        f"| {split} | {metrics.words:,} {unit}s{part} | {metrics.word_perplexity:.2f}{interval} "
        f"| {metrics.token_perplexity:.2f} | {metrics.bits_per_byte:.3f} |"
    )


def _literal(text: str) -> str:
    """A code span in a table's cell, which no file name can break out of."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if len(fence) > 1 else ""
    return fence + space + _one_line(text).replace("|", r"\|") + space + fence


def _one_line(text: str) -> str:
    return " ".join(text.splitlines()).encode(errors="replace").decode()
