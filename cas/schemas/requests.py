"""What a user may ask for. A new option is one field here."""

# mypy takes the requests for dataclasses, which could not extend the frozen `ReadOptions`,
# nor widen a field's type.
# mypy: disable-error-code="misc, assignment"

import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

from cas.controller.budget import parse_budget
from cas.controller.planning.bases import AUTO
from cas.controller.planning.limits import parse_limits
from cas.controller.reporting.comparing import seed_name
from cas.controller.search.strategies import strategy_named
from cas.data.options import HELP, ReadOptions
from cas.data.sources import DataSpec
from cas.data.text import Unit
from cas.errors import InputError, about
from cas.records.metrics import ServingCost
from cas.records.studies import MAX_NAME_LENGTH, is_valid_name
from cas.schemas.base import Body, between
from cas_spaces.coordinates import COORDINATES
from cas_spaces.coordinates.precision import Precision
from cas_spaces.coordinates.target import Format

MAX_BASES, MAX_SEEDS = 8, 32
_SHARE = r"(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?\s*%?"


def _several(given: Any) -> tuple[Any, ...]:
    is_one = isinstance(given, str | dict) or not isinstance(given, Iterable)
    values = [] if given is None else [given] if is_one else given
    return tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in values)


def _joined(given: Any) -> Any:
    return ",".join(map(str, given)) if isinstance(given, list | tuple) else given


def _split(given: Any) -> Any:
    return given.split(",") if isinstance(given, str) else given


def _not_gguf(given: Any) -> Any:
    if str(given).lower() == "gguf":
        raise ValueError(
            "CAS writes no GGUF. Train a decoder with --target transformers, export it, and run "
            "llama.cpp's convert_hf_to_gguf.py on the folder. That leaves out the blend, RNNs, "
            "the mixture head, int8 weights and a pruned vocabulary"
        )
    return given


ExportFormat = Annotated[Literal[Format, "arpa"] | None, BeforeValidator(_not_gguf)]
Paths = Annotated[
    tuple[str, ...], BeforeValidator(_several, json_schema_input_type=str | list[str])
]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Device = Literal["auto", "cpu", "cuda"]
BlendChoice = Literal["auto", "none"]
RayAddress = Annotated[str | None, Field(description="A Ray cluster to use: HOST:PORT, or auto.")]


class ReadRequest(Body, ReadOptions):
    """Has the fields of `ReadOptions`, with their help."""

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        for name, description in HELP.items():
            cls.model_fields[name].description = description
        cls.model_rebuild(force=True)

    @model_validator(mode="after")
    def _check_reading(self) -> Self:
        self.__post_init__()
        return self


class DataRequest(ReadRequest):
    data: Paths = ("ptb",)
    """Files, folders or globs; or ptb (the default), wikitext-2, wikitext-103, enwik8 or text8."""
    unit: Unit | None = None
    """What perplexity is counted in. By default, whichever suits the text."""

    @property
    def data_spec(self) -> DataSpec:
        return DataSpec(paths=self.data, unit=self.unit, **self.as_keywords())


class StudyOptions(DataRequest):
    """What `cas search` and `cas train` share."""

    budget: str
    """Wall time (45s, 10min, 2h, 1d) or device time (3gpu-hours, 0.5gpu-days)."""
    study: str | None = None
    """A name for the study. By default, one made of the base's and the corpus's."""
    old_data: Paths = ()
    """What a base made by CAS was trained on. It is scored before and after, to show forgetting."""
    blend: BlendChoice = "auto"
    """auto mixes in an n-gram model of the training text and a cache, where they help."""
    public_text: bool = False
    """The text holds no secrets, so the blend may keep its rare phrases."""
    train_on_valid: bool = False
    """At the very end, train on the validation text too. It can pay on a small corpus."""
    teacher: Annotated[str | None, Field(min_length=1)] = None
    """A larger decoder that learns the text and writes more of it: auto, none or a model. By
    default auto for the strategies coordinate and start, and otherwise none."""
    window: Annotated[int | None, between(8, 65536)] = None
    """Tokens read at a time. By default, chosen from the base and the documents' length."""
    device: Device = "auto"
    """auto takes a GPU if there is one."""
    workers: Annotated[int | None, between(1, 1024)] = None
    """Trials at a time, by default one for each GPU. In `cas train`, how many share each batch."""
    seed: Annotated[int, between(0, 2**32 - 1)] = 0
    """Seeds the moves, the order of the text and dropout. The splits do not depend on it."""
    steps: Annotated[int | None, between(1, 10**9)] = None
    """For a repeatable study: the steps in each short run, or in the one run of `cas train`."""

    @property
    def old_data_spec(self) -> DataSpec | None:
        return dataclasses.replace(self.data_spec, paths=self.old_data) if self.old_data else None


class NewStudy(StudyOptions):
    """The flags of `cas search`. Over REST, paths start from the server's `--data-root`."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"base": "bert-tiny", "data": "ptb", "budget": "5min"}]}
    )

    base: Annotated[str, BeforeValidator(_joined)] = AUTO
    """An alias, Hub id, folder or study. auto chooses one. Of several, as a,b, the best is kept."""
    strategy: str = "coordinate"
    """coordinate, start, paper, random, tpe or none."""
    space: str | None = None
    """default, paper, paper-freeze, paper-lstm or a TOML file. By default, the strategy's own."""
    max_latency: str | None = None
    """As 20ms: the most that scoring one text of 32 tokens may take, on one CPU thread."""
    max_size: str | None = None
    """As 100MB: the most that the export may take."""
    target: Format = "cas"
    """The export format that the winner must fit."""
    seeds: Annotated[list[Seed] | None, BeforeValidator(_split)] = None
    """As 0,1,2: a study for each in turn, named NAME-seedN, each with the whole budget."""
    select: Literal["perplexity", "wer"] = "perplexity"
    """What chooses among the trials. wer is the word error rate after rescoring --tune-on."""
    tune_on: str | None = None
    """For --select wer: a recogniser's n-best lists."""
    tune_refs: str | None = None
    """Their reference transcripts, unless the lists hold them."""
    keep_trials: bool = False
    """Keep every trial's weights, for `cas export --trial`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        with about("budget"):
            parse_budget(self.budget)
        parse_limits(self.max_latency, self.max_size)
        with about("strategy"):
            strategy_named(self.strategy)
        if (seeds := self.seeds) is not None and (
            self.seed or not 1 <= len(set(seeds)) == len(seeds) <= MAX_SEEDS
        ):
            raise InputError(
                f"Give --seeds from 1 to {MAX_SEEDS} different numbers, and no --seed."
            )
        is_wer = self.select == "wer"
        if is_wer != (self.tune_on is not None) or (self.tune_refs and not is_wer):
            with about("tune_on"):
                raise InputError("Give --select wer and --tune-on together, or neither.")
        if not 1 <= len(self.bases) <= MAX_BASES:
            raise InputError(f"Give --base from 1 to {MAX_BASES} models, as bert-tiny,gpt2.")
        if AUTO in self.bases and self.bases[1:]:
            raise InputError("--base auto stands alone: give it, or name the bases to race.")
        most = MAX_NAME_LENGTH - (len(seed_name("", max(seeds))) if seeds else 0)
        name = "any" if self.study is None else self.study
        if not is_valid_name(name) or name in (".", "..") or len(name) > most:
            raise InputError(
                f"Give --study a name of 1 to {most} printable characters, "
                "with no space at either end."
            )
        return self

    @property
    def bases(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, self.base.split(",")))))

    @property
    def limits(self) -> ServingCost:
        return parse_limits(self.max_latency, self.max_size)


class StudyRequest(NewStudy):
    """With what only a user of this machine may ask, and in Python, what JSON cannot hold."""

    space: str | dict[str, Any] | None = None
    select: Literal["perplexity", "wer"] | Callable[..., Any] = "perplexity"
    tune_on: str | list[dict[str, Any]] | None = None
    ray_address: RayAddress = None
    out: Path | None = Field(None, exclude=True)
    """Makes it `cas train`: a study of one trial, which is exported to this folder."""
    flags: dict[str, Any] = Field(default_factory=dict, exclude=True)
    """The coordinates of that trial, by keyword."""

    @property
    def bases(self) -> list[str]:
        return [self.base] if self.out else super().bases


class TrainRequest(StudyOptions, extra="allow"):
    """Its extra keys are the registered coordinates."""

    out: Path
    """A new or empty folder for the model."""
    base: str | None = None
    """An alias, Hub id, folder or study."""
    like: str | None = None
    """A study whose best base and architecture to reuse. Other options override it."""
    ray_address: RayAddress = None

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        return super().options() | {
            each.keyword: FieldInfo(
                annotation=each.flag_type | None, default=None, description=each.help
            )
            for each in COORDINATES.values()
        }


class Resumption(Body):
    """What is left out stays as it was."""

    add_budget: str | None = None
    """More time, as 10min or 2gpu-hours. A finished study needs it."""
    workers: Annotated[int | None, between(1, 1024)] = None
    """Another number of workers."""
    device: Device | None = None
    """Another device."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.add_budget is not None:
            parse_budget(self.add_budget)
        return self


class ResumeRequest(Resumption):
    ray_address: str | None = None
    """Another Ray cluster, or local to leave one."""
    data: Paths = ()
    """Where the same text is now, if it has moved."""


class ExportOptions(Body):
    format: ExportFormat = None
    """cas, transformers, onnx, or arpa for speech decoders. By default, the model's --target."""
    tokenizer: str | None = None
    """For arpa: a recogniser's Hub id, folder or .nemo file, to count its pieces and not words."""
    precision: Precision | None = None
    """Of the weight matrices. By default, the model's own."""
    blend: BlendChoice = "auto"
    """none leaves out the blend, and so the phrases of the training text that it holds."""
    trial: int | None = None
    """A trial on the front, in place of the best."""
    data: Paths = ()
    """The text on which to measure any change, or for arpa to count. By default, the study's."""

    @model_validator(mode="after")
    def _check_arpa(self) -> Self:
        if self.format != "arpa" and self.tokenizer is not None:
            raise InputError("--tokenizer is for --format arpa. Add that, or leave it out.")
        if self.format == "arpa" and (self.precision or self.blend == "none"):
            raise InputError("An ARPA model is n-grams alone: leave out --precision and --blend.")
        return self


class ExportRequest(ExportOptions):
    model: str
    out: Path


class Loading(Body):
    device: Device = "auto"
    """auto takes a GPU if there is one."""
    storage: str | None = None
    """The database's URL. By default CAS_STORAGE, or else SQLite in CAS_HOME."""


class Scoring(Loading):
    precision: Precision | None = None
    """Of the weight matrices, if not the model's own. The change in perplexity is reported."""


class EvaluationRequest(Scoring, DataRequest):
    split: Literal["valid", "test"] | None = None
    """By default, valid if the data has splits of its own, and otherwise all of it."""
    window: int | None = None
    """Tokens read at a time. By default, the model's own window."""
    stride: int | None = None
    """Tokens from the start of one window to the start of the next."""
    memory: int | None = None
    """Tokens of memory, for Transformer-XL and XLNet."""
    adapt: bool = False
    """Also score by dynamic evaluation: a copy of the model learns from the text as it reads."""


class Sampling(Body):
    max_tokens: int = Field(100, ge=1)
    """Stop here, if no end mark comes first."""
    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    """0 always takes the likeliest token."""
    top_p: Annotated[float, between(0, 1)] = 0.95
    """Draw only from the likeliest tokens that together have this much probability."""
    seed: Annotated[int, between(0, 2**63 - 1)] = 0
    """The same seed gives the same text."""


class Predicting(Body):
    count: Annotated[int, between(1, 100)] = 5
    """How many to list."""


class Completing(Predicting):
    max_words: Annotated[int, between(1, 10)] = 1
    """Offer phrases of up to this many words. Each ends where the model stops being sure."""
    min_probability: Annotated[float, between(0, 1)] = 0.01
    """Leave out offers that are less likely than this, and end each phrase before it is."""


class FilterOptions(Body, coerce_numbers_to_str=True):
    keep: str | None = None
    """The share to keep, as 20% or 0.2, or a band, as 10%-60%."""
    threshold: float | None = Field(None, gt=0, allow_inf_nan=False)
    """The highest perplexity to keep. With --against, the highest ratio of the two perplexities."""
    by: Literal["word", "token", "byte"] = "word"
    """What perplexity is counted in."""
    keep_degenerate: bool = False
    """Also rank rows that are repetition, mostly <unk>, or bare punctuation."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.band is None) == (self.threshold is None):
            raise InputError("Say what to keep: give either --keep, as in 20%, or --threshold.")
        return self

    @property
    def band(self) -> tuple[float, float] | None:
        """Where the kept rows begin and end, as shares of the ranking from the best."""
        if self.keep is None:
            return None
        if match := re.fullmatch(rf"(?:({_SHARE})\s*-\s*)?({_SHARE})", self.keep.strip()):
            # The second's per cent sign serves both, as in 10-60%.
            low, high = (
                float(each.rstrip("%")) / (100 if "%" in each + match[2] else 1)
                for each in match.groups("0")
            )
            if 0 <= low < high <= 1:
                return low, high
        raise InputError(
            f"--keep takes a share, as 20% or 0.2, or a band, as 10%-60%, not {self.keep!r:.40}."
        )


class FilterRequest(Scoring, FilterOptions, ReadRequest):
    against: str | None = None
    """A general model. Rows are then ranked by the difference of the two cross-entropies."""
    skip_bad: bool = False
    """Count and drop broken rows, and go on."""
    score_field: str | None = None
    """Add each row's perplexity under this name."""
    out: Path | None = None
    """A file, or for several inputs a folder. By default, standard output."""
    rejects: Path | None = None
    """The same, for the rows that are not kept."""
    ray_address: RayAddress = None


class RescoreOptions(Body):
    refs: Path | None = None
    """The lists' reference transcripts, as a Kaldi text file."""
    tune_refs: Path | None = None
    """The same, for the lists of --tune-on."""
    weight: Annotated[float | None, between(-1e100, 1e100)] = None
    """Of the model's log-probability, in place of --tune-on."""
    length_bonus: Annotated[float | None, between(-1e100, 1e100)] = None
    """Added for each word, with --weight."""
    write: Literal["jsonl", "nbest", "kaldi", "trn"] = "jsonl"
    """nbest gives the whole lists, reranked. The others give each list's choice."""
    beam_size: int | None = Field(default=None, ge=1)
    """Of NeMo's lists. By default, detected."""
    acoustic_scale: float | None = None
    """Of Kaldi's acoustic costs: 0.1 by default."""
    encoding: str | None = Field(default=None, description=HELP["encoding"])


class RescoreRequest(Scoring, RescoreOptions):
    tune_on: Path | None = None
    """Other lists, with references, on which to tune the weight and the length bonus."""
    keep_whitespace: bool = Field(default=False, description=HELP["keep_whitespace"])
    out: Path | None = None
    """A file for the choices. By default, standard output."""


class ScoreRequest(Scoring, ReadRequest):
    context_field: str | None = None
    """A field that is read before the text, and is not scored."""
    id_field: str | None = None
    """A field that is given back with each score, as its id."""
    per_word: bool = False
    """Add each word's log-probability."""


class ServeRequest(Loading):
    host: str = "127.0.0.1"
    """Any address but loopback needs CAS_TOKEN."""
    port: Annotated[int, between(0, 65535)] = 8000
    """0 takes a free one."""
    model: str | None = None
    """A study, an exported folder or a base, for requests that name no study."""
    data_root: Path | None = None
    """The folder whose files requests may name."""
    max_searches: int = Field(2, ge=0)
    """How many studies may run at once."""
    max_upload: str = "100MB"
    """The largest file that may be uploaded. 0 allows none."""
    allow_origin: list[str] | None = None
    """A site whose pages may call the models. Repeatable."""
    ray_address: RayAddress = None
