"""The README.md of an exported model."""

import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from cas.exporting.folder import parameter_count
from cas.model.model import Loaded
from cas.pretrained.base import Base
from cas.records.metrics import Change, Metrics
from cas.records.studies import Best, Study
from cas.schemas.models import ArpaExport
from cas_spaces.architecture import Architecture, in_words, train_flags
from cas_spaces.coordinates.target import Format

CARD_FILE = "README.md"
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

```sh
cas train {flags} --data FILE --budget 10min --out DIR
```

## Perplexity

| Split | Scored | Perplexity per {unit} | Per token | Bits per byte |
|---|---|---|---|---|
{scores}

Measured with window {window}, stride {stride} and memory {memory}. Counts include one end mark for
each line or row. The validation text was used to choose the model, and the test text was not.

## Use

{use}"""
_USE = {
    "cas": """\
```sh
cas score THIS_FOLDER lines.txt
```

```python
import cas

model = cas.load("THIS_FOLDER")
model.predict("the next")
print(model.score(["a sentence to score"])[0]["logprob"])
```

After `import cas.hf`, transformers' `AutoModelForCausalLM` and `AutoTokenizer` load it too.
""",
    "transformers": """\
```python
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

model = AutoModelForCausalLM.from_pretrained("THIS_FOLDER")
tokenizer = PreTrainedTokenizerFast.from_pretrained("THIS_FOLDER")
text = tokenizer.encode("a sentence to score", add_special_tokens=False, split_special_tokens=True)
ids = torch.tensor([[tokenizer.bos_token_id, *text, tokenizer.eos_token_id]])
logprob = -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
print(logprob)
```

Open each text with `bos_token`, as here. Without `split_special_tokens`, a special token's name in
a text is that token. Give the model at most {window} tokens at a time.{spacing}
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

To generate or complete, run `step.onnx`, which reads its weights from `model.onnx`. It takes new
`input_ids` and a state, whose tensors start with a second dimension of 0. It gives the next token's
`log_probs`, and each tensor of the next state as `next_NAME`.
""",
}
_ARPA_CARD = """\
# A back-off n-gram model over {symbols}

Made with CAS (the `cas-lm` package). The licences of the base and of the data still apply.

**{notice}**

| | |
|---|---|
{facts}

| Split | Scored | Perplexity per {unit} | Unknown | KenLM's, with those | KenLM's, without |
|---|---|---|---|---|---|
{scores}

The first perplexity charges an unknown word for its bytes too, as CAS does for every model. Counts
include one end mark for each line or row. The validation text tuned the model, and the test text
did not. Give a decoder `model.arpa`, and `unigrams.txt` if it asks for a list of words.
"""
_ARPA_HOLDS = {
    True: "It holds no phrase that only one document or line of the training text contains.",
    False: "Whole lines of the training text can be rebuilt from it, so that text must be public.",
}
_CHANGED = "In this export"
_HOLDS = "This model holds"
HOLDS_EVERY_PHRASE = (
    f"{_HOLDS} phrases of its training text, even those that occur once: anyone can rebuild whole "
    "lines from the n-gram tables of its blend. If that text is private, so is the model. "
    "`cas export --blend none` leaves the tables out."
)
_HOLDS_SHARED_PHRASES = (
    f"{_HOLDS} phrases that recur in its training text, in the n-gram tables of its blend, but no "
    "phrase that only one document or line contains. `cas export --blend none` leaves the tables "
    "out. The network itself can still memorise text."
)
_FOLDERS = re.compile(r"(?<![\w:/.])/(?:[^/\s]+/)+")
"""Those of a path, which a warning may quote from an error."""
_ALONE = ", network alone"
_DATA, _BASE, _TOKENS, _BLEND = "Data", "Base", "Tokens trained on", "Blend"
_TEACHER = "Also trained on text by"


@dataclass(frozen=True, slots=True, kw_only=True)
class History:
    """What a card says that the model's files do not. The text is Markdown."""

    architecture: Architecture
    """As it was trained. The files have any adapters merged in."""
    origin: dict[str, str] = field(default_factory=dict)
    """The data, the base and the tokens trained on, by their titles."""
    scores: dict[str, str] = field(default_factory=dict)
    """The rest of each row of the perplexity table, by its first cell."""
    notices: tuple[str, ...] = ()

    def without_scores(self) -> "History":
        notices = tuple(each for each in self.notices if not each.startswith(_CHANGED))
        return replace(self, scores={}, notices=notices)

    def without_blend(self) -> "History":
        """Only the network's own scores stay true."""
        alone = {k.removesuffix(_ALONE): row for k, row in self.scores.items() if _ALONE in k}
        return replace(self.without_scores(), scores=alone)

    def after(self, changes: list[str], change: Change, unit: str) -> "History":
        notice = (
            f"{_CHANGED} {', and '.join(changes)}. On {change.text}, that takes the perplexity per "
            f"{unit} from {change.before.word_perplexity:.2f} to "
            f"{change.after.word_perplexity:.2f}."
        )
        scores = self.scores or {f"On {change.text}": _score_row(change.after, unit)}
        return replace(self, scores=scores, notices=(*self.notices, notice))


def _teacher_row(study: Study | None) -> dict[str, str]:
    if not (study and study.plan and (teaching := study.plan.teaching) and teaching.written_tokens):
        return {}
    name = Path(teaching.name).name if Path(teaching.name).is_absolute() else teaching.name
    return {_TEACHER: f"{_literal(name)}, whose licence may apply too"}


def study_history(study: Study, best: Best, base: Base | None, loaded: Loaded) -> History:
    origin = {_DATA: _literal(study.settings.corpus)}
    name = _literal(loaded.model.spec.architecture.base)
    if base and not base.manifest.pretrained:
        origin[_BASE] = f"{name}, from random weights"
    elif base and base.manifest.revision:
        origin[_BASE] = f"{name} at revision {_literal(base.manifest.revision)}"
    if best.tokens_trained:
        origin[_TOKENS] = f"{best.tokens_trained:,}"
    return History(
        architecture=best.architecture,
        origin=origin | _teacher_row(study if best.taught else None),
        scores=scores_of(best, loaded.lexicon.conventions.unit),
        notices=study.warnings or (),
    )


def scores_of(best: Best, unit: str) -> dict[str, str]:
    splits = {"Validation": best.valid, "Test": best.test}
    if best.blend:
        splits |= {f"Validation{_ALONE}": best.network.valid, f"Test{_ALONE}": best.network.test}
    if old := best.old_text:
        splits |= {"Old text, before": old.before, "Old text, now": old.after}
    return {split: _score_row(metrics, unit) for split, metrics in splits.items() if metrics}


def card_history(folder: Path, loaded: Loaded) -> History:
    """From an export's own card, which nothing else in the folder repeats.

    Its scores are not those of the folder if the blend has since been taken out by hand.
    """
    file = folder / CARD_FILE
    card = file.read_text("utf-8", "replace") if file.is_file() else ""
    rows = dict(re.findall(r"^\| (.+?) \| (.+) \|$", card, re.M))
    scores = re.findall(r"^\| ([^|\n]+) \| (\d[^|\n]*(?:\|[^|\n]+){3}) \|$", card, re.M)
    notices = re.findall(r"^\*\*(.+)\*\*$", card, re.M)
    rank = rows.get("Adapter", "").strip("`")
    history = History(
        architecture=replace(
            loaded.model.spec.architecture, adapter=int(rank) if rank.isdecimal() else 0
        ),
        origin={title: rows[title] for title in (_DATA, _BASE, _TOKENS, _TEACHER) if title in rows},
        scores={split: row for split, row in scores if split != "The model that it was made from"},
        notices=tuple(each for each in notices if not each.startswith(_HOLDS)),
    )
    lost_blend = rows.get(_BLEND, "none") != "none" and loaded.model.blend is None
    return history.without_blend() if lost_blend else history


def model_card(loaded: Loaded, form: Format, history: History, latency_seconds: float) -> str:
    model, spec, conventions = loaded.model, loaded.model.spec, loaded.lexicon.conventions
    own, notices = spec.architecture, list(history.notices)
    architecture = replace(history.architecture, base=own.base, precision=own.precision)
    if model.blend is not None and model.blend.ngrams is not None:  # A cache holds no text.
        notices.insert(0, _HOLDS_SHARED_PHRASES if model.blend.private else HOLDS_EVERY_PHRASE)
    facts = {
        _BASE: _literal(architecture.base),
        **history.origin,
        "Family": f"{spec.config['model_type']}, {architecture.depth} blocks",
        **{title: f"`{value}`" for title, value in in_words(architecture).items()},
        "Parameters": f"{parameter_count(model):,}",
        _BLEND: " and ".join(model.blend.parts) if model.blend else "none",
        "White space": "modelled" if conventions.verbatim else "counts as one space",
        "The tokenizer loses": ", ".join(loaded.lexicon.losses) or "nothing",
        "Latency": f"{1e3 * latency_seconds:.3g} ms for 32 tokens, on one CPU thread",
    }
    keeps = conventions.verbatim and conventions.unit != "byte"
    spacing = "" if conventions.verbatim else " Give it single spaces between words."
    return _CARD.format(
        library=form,
        notices="".join(f"\n**{_FOLDERS.sub('', _one_line(each))}**\n" for each in notices),
        facts=_table(facts),
        flags=_one_line(train_flags(architecture)) + " --keep-whitespace" * keeps,
        unit=conventions.unit,
        scores=_table(history.scores or {"Validation": "not scored | | |"}),
        use=_USE[form].format(window=spec.window, end=conventions.end_id, spacing=spacing),
        **asdict(spec.protocol),
    )


def arpa_card(model: ArpaExport, history: History, study: Study | None) -> str:
    """It counts the `study`'s teacher's text even if the winner did not train on that."""
    pieces = model.tokenizer and f"the pieces of {_literal(_FOLDERS.sub('', model.tokenizer))}"
    facts = history.origin | _teacher_row(study)
    facts |= {
        "N-grams of each order": ", ".join(f"{count:,}" for count in model.ngrams),
        "Counted in text that models wrote": f"{model.written:,}",
        "The training text's weight": f"{model.text_weight:g}",
    }
    row = "{words:,} | {word_perplexity:.2f} | {unknown:,} | {including_unknown:.2f} | "
    row += "{excluding_unknown:.2f}"
    scores = {"Validation": row.format(**dict(model.valid)), "Test": row.format(**dict(model.test))}
    return _ARPA_CARD.format(
        symbols=pieces or f"{model.unit}s",
        notice=_ARPA_HOLDS[model.private],
        facts=_table(facts),
        unit=model.unit,
        scores=_table(scores),
    )


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"| {title} | {rest} |" for title, rest in rows.items())


def _score_row(metrics: Metrics, unit: str) -> str:
    part = "the whole split" if metrics.complete else "a part of the split"
    bounds = metrics.word_perplexity_interval
    interval = " (95%: {:.1f} to {:.1f})".format(*bounds) if bounds else ""
    return (
        f"{metrics.words:,} {unit}s ({part}) | {metrics.word_perplexity:.2f}{interval} "
        f"| {metrics.token_perplexity:.2f} | {metrics.bits_per_byte:.3f}"
    )


def _literal(text: str) -> str:
    """A code span in a table's cell, which no file name can break out of."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if len(fence) > 1 else ""
    return fence + space + _one_line(text).replace("|", r"\|") + space + fence


def _one_line(text: str) -> str:
    return " ".join(text.splitlines()).encode(errors="replace").decode()
