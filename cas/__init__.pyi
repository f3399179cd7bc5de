# For editors and type checkers. `python docs/make_reference.py` writes it, so do not edit it.
# fmt: off
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from cas.errors import CasError as CasError
from cas.errors import InputError as InputError
from cas.inference.model import Model
from cas.library import Callbacks, Name

def compare(
    *studies: str, storage: str | None = None,
) -> dict[str, Any]:
    """Studies side by side, each against the first. A name may stand for its seeds."""

def evaluate(
    model: Name | Model, data: Name | Iterable[Any] | None = ('ptb',), *,
    progress: bool | None = None, field: str | None = None, encoding: str | None = None,
    header: bool | None = None, read_as: Literal['text', 'kaldi'] | None = None,
    keep_whitespace: bool = False, unit: Literal['word', 'character', 'byte'] | None = None,
    device: Literal['auto', 'cpu', 'cuda'] = 'auto', storage: str | None = None,
    precision: Literal['float32', 'bfloat16', 'int8'] | None = None,
    split: Literal['valid', 'test'] | None = None, window: int | None = None,
    stride: int | None = None, memory: int | None = None, adapt: bool = False,
) -> dict[str, Any]:
    """A model's perplexity on a corpus or a file. `model` may be what `load` returned."""

def export(
    study: str | Name, out: str | Name, *, storage: str | None = None,
    format: Literal['cas', 'transformers', 'onnx', 'arpa'] | None = None,
    tokenizer: str | None = None, precision: Literal['float32', 'bfloat16', 'int8'] | None = None,
    blend: Literal['auto', 'none'] = 'auto', trial: int | None = None,
    data: Name | Iterable[Any] | None = (),
) -> dict[str, Any]:
    """Write a study's best model so far, or an exported one, into the new or empty folder `out`."""

def load(
    model: str | Name, *, keep_whitespace: bool = False,
    device: Literal['auto', 'cpu', 'cuda'] = 'auto', storage: str | None = None,
    precision: Literal['float32', 'bfloat16', 'int8'] | None = None,
) -> Model:
    """Open an exported folder, a study's best model so far, or an untuned base."""

def resume(
    study: str, *, select: Callable[[Model], float] | None = None, storage: str | None = None,
    progress: bool | None = None, callbacks: Callbacks = None, add_budget: str | None = None,
    workers: int | None = None, device: Literal['auto', 'cpu', 'cuda'] | None = None,
    ray_address: str | None = None, data: Name | Iterable[Any] | None = (),
) -> dict[str, Any]:
    """Go on with a study, and return it. One that selects by a function needs that again."""

def search(
    base: Name | Iterable[Name] | None = 'auto', budget: str = ..., *, dry_run: bool = False,
    storage: str | None = None, progress: bool | None = None, callbacks: Callbacks = None,
    field: str | None = None, encoding: str | None = None, header: bool | None = None,
    read_as: Literal['text', 'kaldi'] | None = None, keep_whitespace: bool = False,
    data: Name | Iterable[Any] | None = ('ptb',),
    unit: Literal['word', 'character', 'byte'] | None = None, study: str | None = None,
    old_data: Name | Iterable[Any] | None = (), blend: Literal['auto', 'none'] = 'auto',
    public_text: bool = False, train_on_valid: bool = False, teacher: Name | None = None,
    window: int | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto',
    workers: int | None = None, seed: int = 0, steps: int | None = None,
    strategy: str = 'coordinate', space: Name | dict[str, Any] | None = None,
    max_latency: str | None = None, max_size: str | None = None,
    target: Literal['cas', 'transformers', 'onnx'] = 'cas',
    seeds: str | Iterable[int] | None = None,
    select: Literal['perplexity', 'wer'] | Callable[..., Any] = 'perplexity',
    tune_on: Name | Iterable[Any] | None = None, tune_refs: Name | None = None,
    keep_trials: bool = False, ray_address: str | None = None,
) -> dict[str, Any]:
    """Search, and return the study, with `seeds` their comparison, or with `dry_run` the plan."""

def status(
    study: str | None = None, *, storage: str | None = None,
) -> Any:
    """One study with its trials, or a list of all the studies, newest first."""

def texts(
    documents: Iterable[str],
) -> Path:
    """Strings in memory as something to give as `data`. Each is a document, like a table's row."""

def train(
    base: Name | Iterable[Name] | None = None, budget: str = ..., out: Name = ..., *,
    storage: str | None = None, progress: bool | None = None, callbacks: Callbacks = None,
    field: str | None = None, encoding: str | None = None, header: bool | None = None,
    read_as: Literal['text', 'kaldi'] | None = None, keep_whitespace: bool = False,
    data: Name | Iterable[Any] | None = ('ptb',),
    unit: Literal['word', 'character', 'byte'] | None = None, study: str | None = None,
    old_data: Name | Iterable[Any] | None = (), blend: Literal['auto', 'none'] = 'auto',
    public_text: bool = False, train_on_valid: bool = False, teacher: Name | None = None,
    window: int | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto',
    workers: int | None = None, seed: int = 0, steps: int | None = None, like: str | None = None,
    ray_address: str | None = None, freeze: str | None = None, adapter: str | None = None,
    rnn: str | Iterable[str] | None = None, readout: Literal['shift', 'query'] | None = None,
    head: Literal['pretrained', 'linear', 'mixture'] | None = None, memory: int | None = None,
    objective: Literal['causal', 'permutation'] | None = None, learning_rate: float | None = None,
    dropout: float | None = None, l2sp: float | None = None, keep_blocks: str | None = None,
    feed_forward: float | None = None, widths: str | None = None,
    vocabulary: Literal['whole', 'corpus'] | None = None,
    precision: Literal['float32', 'bfloat16', 'int8'] | None = None,
    target: Literal['cas', 'transformers', 'onnx'] | None = None,
) -> dict[str, Any]:
    """Train one architecture into the folder `out`. Each coordinate is a keyword."""
