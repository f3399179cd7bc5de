"""Views of a model: its metrics, its evaluation and its export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from cas.data.text import Layout, Unit
from cas.records.studies import Best as BestRecord
from cas.schemas.base import Number, View, shared_fields
from cas_spaces.architecture import Architecture, Cell, cells
from cas_spaces.coordinates.precision import Precision
from cas_spaces.coordinates.target import Format


class Metrics(View):
    nats: Number
    """The total loss: minus the natural logarithm of the text's probability."""
    words: int
    tokens: int
    bytes: int
    complete: bool
    """False if only a part of the split was scored."""
    word_perplexity: Number
    word_perplexity_interval: tuple[Number, Number] | None
    """Of a part: where the whole split's perplexity lies, at 95%."""
    token_perplexity: Number
    bits_per_byte: Number


class SplitMetrics(View):
    valid: Metrics
    test: Metrics | None


class OldText(View):
    """On one sample of its validation split."""

    before: Metrics
    after: Metrics


class Best(View):
    trial: int
    architecture: Architecture
    layers: list[Cell]
    valid: Metrics
    """Of the validation sample, until the study finishes."""
    test: Metrics | None
    blend: Sequence[str]
    """What is mixed with the network: "ngrams", "cache", both or neither."""
    network: SplitMetrics
    """Without the blend, on the same text."""
    measure: Number | None
    """What `--select` chose it by. Once the study finishes, with the blend."""
    tokens_trained: int | None
    window: int | None
    """The one that it reads with, if that is longer than the one that it was trained on."""
    old_text: OldText | None
    """With `--old-data`: the metrics on that text, before and after this study."""
    latency_seconds: Number | None
    """To score one text of 32 tokens, on one thread of the CPU. Null until the study finishes."""
    size_bytes: int | None
    """Of its export."""

    @classmethod
    def of(cls, best: BestRecord, **more: Any) -> Self:
        more |= {
            "layers": cells(best.architecture),
            "window": best.protocol and best.protocol.window,
            "blend": best.blend.parts if best.blend else (),
        }
        return cls(**shared_fields(cls, best) | shared_fields(cls, best.serving) | more)


class Change(View):
    """What rounding, folding or leaving the blend out has done, on one text."""

    text: str
    """Which text that is."""
    before: Metrics
    after: Metrics


class Converted(View):
    """An export that was made from another."""

    out: Path
    format: Format
    precision: Precision
    unit: str
    latency_seconds: Number | None
    size_bytes: int | None
    change: Change | None = None
    warnings: Sequence[str]


class Exported(Best, Converted):
    """Where there is a `change`, the metrics are those after it."""

    study: str


class ArpaMetrics(View):
    words: int
    unknown: int
    """Words, or a tokenizer's pieces, that the model does not list."""
    word_perplexity: Number
    """As everywhere in CAS: an unknown word is charged for its bytes too."""
    including_unknown: Number
    """Per word or piece, as KenLM gives it: an unknown one costs only `<unk>`."""
    excluding_unknown: Number


class ArpaExport(View):
    out: Path
    format: str = "arpa"
    unit: str
    tokenizer: str | None
    private: bool
    """Whether it holds no phrase that only one document or line of the training text has."""
    ngrams: Sequence[int]
    """How many it lists of each order."""
    written: int
    """The words or pieces that were counted in the teacher's text and the network's samples."""
    text_weight: float
    """The training text's, against that of what was written."""
    valid: ArpaMetrics
    test: ArpaMetrics
    size_bytes: int


class EvaluationProtocol(View):
    window: int
    stride: int
    memory: int
    layout: Layout
    unit: Unit
    lossy: Sequence[str]


class Evaluation(Metrics):
    data: str
    split: str
    protocol: EvaluationProtocol
    adapted: Metrics | None = None
    """With dynamic evaluation, if that was asked for. The other metrics are without it."""
