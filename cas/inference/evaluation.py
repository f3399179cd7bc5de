"""A model's perplexity on a corpus or a file."""

from copy import deepcopy
from dataclasses import asdict, replace

from cas.data.lexicon import Lexicon
from cas.data.sources import DataSpec, fetch, open_as_trained, open_corpus, open_whole
from cas.data.summary import loses_layout
from cas.data.text import Corpus, Split
from cas.data.tokens import open_tokens, tokenise
from cas.errors import InputError
from cas.inference.opening import open_model
from cas.inference.scoring import change_precision
from cas.model.adapt import evaluate_adapting
from cas.model.evaluation import evaluate
from cas.model.model import LanguageModel, Loaded
from cas.progress import Observer
from cas.records.metrics import Protocol
from cas.schemas.base import shared_fields
from cas.schemas.models import Evaluation, Metrics
from cas.schemas.requests import EvaluationRequest


def _read_split(data: DataSpec, split: Split | None, loaded: Loaded) -> tuple[Corpus, str]:
    """A corpus of just one split, as the model's own study would have made it, and its name.

    Without `split`, data with splits of its own gives its validation text, and other files are
    read whole.
    """
    if split is None and not data.has_own_splits():
        return open_whole(data), "all"
    is_tuned, split = loaded.model.kept is not None, split or "valid"
    corpus = open_as_trained(data, loaded.seen) if is_tuned else open_corpus(data)
    if split == "valid" and loaded.seen and loaded.seen.has_learnt_valid(corpus):
        raise InputError(
            f"With --train-on-valid, the validation split of {corpus.name} was trained on, so its "
            "perplexity would be far too good. Give --split test."
        )
    return replace(corpus, splits={split: corpus.splits[split]}), split


def _choose_protocol(model: LanguageModel, request: EvaluationRequest) -> Protocol:
    """The model's own protocol, with any changes that it can honour."""
    own, backbone = model.spec.protocol, model.backbone
    window, stride, memory = request.window, request.stride, request.memory
    architecture = replace(model.spec.architecture, memory=memory or 0)  # Checks its range.
    if memory and not backbone.memory:
        raise InputError(f"{architecture.base} keeps no memory: leave out --memory.")
    if window is not None and not 1 <= window <= backbone.longest_window:
        raise InputError(f"--window must be from 1 to {backbone.longest_window} for this model.")
    size = window or own.window
    return Protocol(
        window=size,
        stride=max(1, size * own.stride // own.window) if stride is None else stride,
        memory=own.memory if memory is None else memory,
    )


def evaluate_model(
    model: str | Loaded, request: EvaluationRequest, observer: Observer
) -> Evaluation:
    """The text is read first, so that a mistake in it does not wait for the model."""
    data, split, adapt = request.data_spec, request.split, request.adapt
    fetch(data, observer.downloading)
    if not data.is_named:
        open_whole(data)
    loaded = open_model(model, request.device, request.storage) if isinstance(model, str) else model
    corpus, name = _read_split(data, split, loaded)
    if request.precision not in (None, loaded.model.precision):
        loaded = replace(loaded, model=deepcopy(loaded.model))  # The caller may still hold it.
        (segments,) = corpus.splits.values()
        change_precision(loaded, request.precision, (segment.text for segment in segments()))
    if adapt and loaded.model.precision != "float32":
        raise InputError("Quantised weights cannot learn: give --adapt with --precision float32.")
    conventions = loaded.lexicon.conventions
    if conventions.verbatim and conventions.unit != "byte" and not data.keep_whitespace:
        corpus, name = _read_split(replace(data, keep_whitespace=True), split, loaded)
    protocol = _choose_protocol(loaded.model, request)
    lexicon = Lexicon(
        loaded.lexicon.file,
        replace(conventions, unit=corpus.unit, trained_unit=conventions.own_unit),
    )
    if data.keep_whitespace:
        lexicon = lexicon.keeping_whitespace(loaded.model.spec.architecture.base)
    tokens = open_tokens(tokenise(corpus, lexicon), next(iter(corpus.splits)))
    done, total = 0, len(tokens) * (1 + adapt)

    def on_window(scored: int) -> None:
        nonlocal done
        done += scored
        observer.scoring(min(done, total), total)

    metrics = evaluate(loaded.model, tokens, None, protocol, on_window).metrics
    adapted = evaluate_adapting(loaded.model, tokens, protocol, on_window) if adapt else None
    lossy = [*lexicon.losses, *["whitespace"] * loses_layout(corpus, lexicon)]
    read = asdict(protocol) | {"layout": corpus.layout, "unit": corpus.unit, "lossy": lossy}
    more = {"data": corpus.name, "split": name, "protocol": read, "adapted": adapted}
    return Evaluation.model_validate(shared_fields(Metrics, metrics) | more)
