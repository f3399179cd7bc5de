"""Changing a model for its export, so that every metric that is reported stays the export's own."""

import logging
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

from cas.data.sources import DataSpec, open_as_trained, open_corpus, to_measure_on
from cas.data.text import Corpus, Segment, Split
from cas.data.tokens import open_tokens, tokenise
from cas.errors import CasError
from cas.exporting.card import History, scores_of
from cas.exporting.transformers_format import check_fits, needs_folding, plain_model
from cas.files import short_hash
from cas.model.evaluation import evaluate
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.model.sampling import sample_texts
from cas.records.metrics import Change, Metrics, ServingCost, SplitMetrics
from cas.records.studies import Best, Study
from cas.schemas.requests import ExportRequest
from cas.store.folder import folder_of
from cas_spaces.coordinates.precision import Precision
from cas_spaces.coordinates.target import Format

_NO_BLEND = "the blend is left out"
_OWN_TEXT, _GIVEN_TEXT = "the validation text", "the validation part of --data"
_SAMPLED_TEXT = "text sampled from the model, for want of --data"
_TEST_TEXT = "the test text"
_WORK = 1e12
"""Multiply-adds to spend on one measurement, within these bounds on its words."""
_WORDS = 2000, 100_000
_SAMPLED_TEXTS, _SAMPLED_TOKENS = 256, 32


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """A model that is to be exported, with all that is known of it."""

    loaded: Loaded
    history: History
    scored_in: Precision
    """The precision that the known metrics were measured in."""
    study: Study | None
    best: Best | None
    """The study's record of this model, if its metrics on held-out text are known."""
    change: Change | None = None


def convert(source: Source, request: ExportRequest, form: Format) -> Source:
    """The model as the format and the request want it. The source's may be changed in place."""
    loaded, best = source.loaded, source.best
    model, unit = loaded.model, loaded.lexicon.conventions.unit
    precision = request.precision or model.spec.architecture.precision
    if is_plain := form == "transformers":
        check_fits(model, precision)
    keeps_blend = request.blend == "auto" and not is_plain
    changes = [_NO_BLEND] if model.blend is not None and not keeps_blend else []
    if is_plain and needs_folding(model):
        changes.append("the head is folded into a plain softmax")
    # transformers holds every tensor in the lower precision, where CAS holds only the matrices.
    if precision != source.scored_in or (is_plain and precision != "float32"):
        changes.append(f"the weights are in {precision}")
    if not changes:
        return replace(source, loaded=_changed(loaded, form, precision, keeps_blend))

    only_blend = changes == [_NO_BLEND]  # A study has scored its network alone already.
    history = source.history.without_blend() if only_blend else source.history.without_scores()
    if best and only_blend and not request.data:
        change = Change(text=_OWN_TEXT, before=best.valid, after=best.network.valid)
        loaded = _changed(loaded, form, precision, keeps_blend)
    else:
        text, found = _text_for(source, request.data)
        if (corpus := to_measure_on(found, loaded.seen)) is not found:
            text = _TEST_TEXT
        if model.precision != source.scored_in:  # A study's own weights stay in float32.
            set_precision(model := deepcopy(model), source.scored_in)
        before = _metrics(replace(loaded, model=model), corpus)
        loaded = _changed(loaded, form, precision, keeps_blend, corpus)
        change = Change(text=text, before=before, after=_metrics(loaded, corpus))

    if best and only_blend:
        best = _with_metrics(best, best.network, None)
    elif best and change.text in (_OWN_TEXT, _GIVEN_TEXT):
        alone = replace(loaded, model=loaded.model.without_blend())
        network = SplitMetrics(valid=_metrics(alone, corpus)) if loaded.model.blend else None
        best = _with_metrics(best, SplitMetrics(valid=change.after), network)
        if change.text == _OWN_TEXT:
            history = replace(history, scores=scores_of(best, unit))
    else:  # No validation perplexity is known.
        best = None
    history = history.after(changes, change, unit)
    return replace(source, loaded=loaded, history=history, best=best, change=change)


def _changed(
    loaded: Loaded,
    form: Format,
    precision: Precision,
    keeps_blend: bool,
    text: Corpus | None = None,
) -> Loaded:
    model = loaded.model
    if not keeps_blend:
        model.blend = None
    if form == "transformers":
        set_precision(model, "float32")
        train = open_tokens(tokenise(text, loaded.lexicon), "train") if text else None
        return replace(loaded, model=plain_model(model, train, precision))
    set_precision(model, precision)
    model.spec = replace(model.spec, architecture=replace(model.spec.architecture, target="cas"))
    return loaded


def _with_metrics(best: Best, own: SplitMetrics, network: SplitMetrics | None) -> Best:
    """`network` is given if the blend stays. Nothing else that was measured holds any longer."""
    blend = replace(best.blend, network=network) if best.blend and network else None
    best = replace(best, measure=None, old_text=None, serving=ServingCost())
    return replace(best, valid=own.valid, test=own.test, blend=blend)


def _metrics(loaded: Loaded, corpus: Corpus) -> Metrics:
    """On a sample of the validation split, which is the same at any precision."""
    model, valid = loaded.model, open_tokens(tokenise(corpus, loaded.lexicon), "valid")
    work_per_word = 2 * model.spec.architecture.depth * 12 * model.backbone.width**2
    return evaluate(
        model, valid, int(min(max(_WORK / work_per_word, _WORDS[0]), _WORDS[1]))
    ).metrics


def _text_for(source: Source, paths: tuple[str, ...]) -> tuple[str, Corpus]:
    """From `paths`; else the study's own, if that is still there; else the model's own writing."""
    loaded, conventions = source.loaded, source.loaded.lexicon.conventions
    if paths:
        keeps = conventions.verbatim and conventions.unit != "byte"
        return _GIVEN_TEXT, open_as_trained(
            DataSpec(paths=paths, keep_whitespace=keeps), loaded.seen
        )
    try:
        if study := source.study:
            data = folder_of(study).located(study.settings.data)
            corpus = open_corpus(data, seen=loaded.seen and loaded.seen.ancestors)
            if corpus.fingerprint == study.settings.fingerprint:
                return _OWN_TEXT, corpus
    except (CasError, OSError) as error:
        logging.getLogger("cas").debug("Cannot read the study's text: %s", error)
    return _SAMPLED_TEXT, _sampled(loaded)


def _sampled(loaded: Loaded) -> Corpus:
    texts = sample_texts(loaded, _SAMPLED_TEXTS, _SAMPLED_TOKENS, seed=0)
    lines = [Segment(text.strip()) for text, _ in texts]
    halves: dict[Split, list[Segment]] = {"train": lines[::2], "valid": lines[1::2]}
    return Corpus(
        name="sampled",
        layout="documents",
        unit=loaded.lexicon.conventions.unit,
        fingerprint=short_hash(lines),
        splits={split: partial(iter, own) for split, own in halves.items()},
    )
