"""Changing a model for its export, so that every metric that is reported stays the export's own."""

from copy import deepcopy
from dataclasses import dataclass, replace

from cas.exporting import transformers_format as stock
from cas.exporting.card import History, scores_of
from cas.exporting.measuring import Texts, texts_for
from cas.exporting.source import Source
from cas.model.model import LanguageModel, Loaded
from cas.model.precision import set_precision
from cas.records.metrics import Change, ServingCost, SplitMetrics
from cas.records.studies import Best
from cas.schemas.requests import ExportRequest
from cas_spaces.coordinates.precision import Precision
from cas_spaces.coordinates.target import Format

_NO_BLEND = "the blend is left out"


@dataclass(frozen=True, slots=True)
class Conversion:
    loaded: Loaded
    history: History
    best: Best | None
    """With the metrics of `loaded`, or None if no held-out text was at hand to measure them on."""
    change: Change | None = None


def convert(source: Source, request: ExportRequest, form: Format) -> Conversion:
    """It may change the source's model in place."""
    model, best, history = source.loaded.model, source.best, source.history
    precision = request.precision or model.spec.architecture.precision
    is_stock, unit = form == "transformers", source.loaded.lexicon.conventions.unit
    if is_stock:
        stock.check_fits(model, precision)
    keeps_blend = request.blend == "auto" and not is_stock
    changes = [_NO_BLEND] * (model.blend is not None and not keeps_blend)
    if is_stock and stock.needs_folding(model):
        changes.append("the head is folded into a plain softmax")
    # transformers holds every tensor in the lower precision, where CAS holds only the matrices.
    if precision != source.scored_in or (is_stock and precision != "float32"):
        changes.append(f"the weights are in {precision}")
    if not changes:
        return Conversion(_changed(source.loaded, form, precision, keeps_blend), history, best)

    history = history.without_blend() if changes == [_NO_BLEND] else history.without_scores()
    if best and changes == [_NO_BLEND]:  # The study has scored its network alone already.
        change = Change(text="the validation text", before=best.valid, after=best.network.valid)
        best = _with_metrics(best, best.network, None)
        if not request.data:
            loaded = _changed(source.loaded, form, precision, keeps_blend)
            return Conversion(loaded, history.after(changes, change, unit), best, change)

    texts = texts_for(source.loaded, source.study, request.data)
    before = texts.metrics(_as_scored(source))
    loaded = _changed(source.loaded, form, precision, keeps_blend, texts)
    change = Change(text=texts.name, before=before, after=texts.metrics(loaded.model))
    if best and changes != [_NO_BLEND]:
        best = _measured(best, loaded.model, texts, change) if texts.is_held_out else None
        if best and texts.is_own:
            history = replace(history, scores=scores_of(best, unit))
    return Conversion(loaded, history.after(changes, change, unit), best, change)


def _changed(
    loaded: Loaded,
    form: Format,
    precision: Precision,
    keeps_blend: bool,
    texts: Texts | None = None,
) -> Loaded:
    model = loaded.model
    if not keeps_blend:
        model.blend = None
    if form == "transformers":
        set_precision(model, "float32")
        plain = stock.plain_model(model, texts.train if texts else None, precision)
        return replace(loaded, model=plain)
    set_precision(model, precision)
    model.spec = replace(model.spec, architecture=replace(model.spec.architecture, target="cas"))
    return loaded


def _as_scored(source: Source) -> LanguageModel:
    """A study keeps its weights in float32, even if it reports them quantised."""
    model = source.loaded.model
    if model.precision != source.scored_in:
        set_precision(model := deepcopy(model), source.scored_in)
    return model


def _measured(best: Best, model: LanguageModel, texts: Texts, change: Change) -> Best:
    network = None
    if (blend := model.blend) is not None:
        model.blend = None
        network, model.blend = SplitMetrics(valid=texts.metrics(model)), blend
    return _with_metrics(best, SplitMetrics(valid=change.after), network)


def _with_metrics(best: Best, own: SplitMetrics, network: SplitMetrics | None) -> Best:
    """`network` is given if the blend stays. Nothing else that was measured holds any longer."""
    blend = replace(best.blend, network=network) if best.blend and network else None
    return replace(
        best, valid=own.valid, test=own.test, blend=blend, old_text=None, serving=ServingCost()
    )
