"""Exporting: from a study or an export, to any format and precision, with the card's figures."""

import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from cas import schemas
from cas.controller.limits import format_serving, limited
from cas.errors import InputError
from cas.export import stock
from cas.export.card import Facts, model_card
from cas.export.extras import check_extra
from cas.export.folder import load_export, save_export
from cas.export.measuring import texts_for
from cas.export.study import Trained, latest, only_export, read_best, read_trial
from cas.files import atomic_folder, check_new_folder, stamp
from cas.model.evaluation import probe_for_leaks
from cas.model.latency import latency_seconds
from cas.model.model import Loaded
from cas.model.precision import set_precision
from cas.pretrained.base import Base
from cas.pretrained.hub import is_export
from cas.records import Best, Change, Serving, Study, Training
from cas.store.folder import is_exported
from cas.store.studies import Studies, open_studies


@dataclass(frozen=True, slots=True)
class _Source:
    loaded: Loaded
    study: Study | None = None
    best: Best | None = None
    base: Base | None = None
    folder: Path | None = None
    """If it is an export already."""


def export_model(request: schemas.ExportRequest, storage: str | None = None) -> schemas.Converted:
    """A study may be running."""
    check_new_folder(request.out)
    if request.format == "onnx":
        check_extra()
    with open_studies(storage) as studies:
        source = _open(studies, request)
    return _write(source, request, replaces=False)


def export_trained(study: Study) -> Training:
    """Write a study of `cas train` to its `--out`, where only its own last export may stand."""
    training = study.settings.training
    assert training
    request = schemas.ExportRequest(model=study.name, out=training.out)
    _write(_of_study(study, read_best(study, "cpu")), request, is_exported(study))
    return replace(training, exported=stamp(*sorted(training.out.glob("*"))))


def _of_study(study: Study, trained: Trained) -> _Source:
    return _Source(trained.loaded, study, trained.best, trained.base)


def _open(studies: Studies, request: schemas.ExportRequest) -> _Source:
    name, number = request.model, request.trial
    if not studies.find(name) and is_export(folder := Path(name).expanduser().resolve()):
        if number is not None:
            raise InputError(f"{name} is one model: --trial chooses among a study's.")
        study = next((each for each in studies.all() if only_export(each) == folder), None)
        return _Source(load_export(folder), study, study.best if study else None, None, folder)
    study = studies.get(name)
    if number is not None and not (study.best and number == study.best.trial):
        return _of_study(study, read_trial(studies, study, number))
    if own := only_export(study):
        return _Source(load_export(own), study, study.best, None, own)
    trained = latest(studies, name, "cpu")
    return _of_study(studies.get(name), trained)


def _write(source: _Source, request: schemas.ExportRequest, replaces: bool) -> schemas.Converted:
    own = source.loaded.model.spec.architecture
    form, precision = request.format or own.target, request.precision or own.precision
    if form == "transformers":
        stock.check_fits(source.loaded.model, precision)
    elif form == "onnx":
        check_extra()
    probe_for_leaks(source.loaded.model)
    facts = Facts(
        format=form,
        base=source.base,
        study=source.study,
        best=source.best,
        warnings=(source.study.warnings or ()) if source.study else (),
    )
    if source.folder and not source.study and (card := source.folder / "README.md").is_file():
        facts = replace(facts, earlier_card=card.read_text("utf-8", "replace"))
    loaded, facts = _converted(source, request, facts)
    with atomic_folder(request.out.resolve()) as scratch:
        if source.folder and form == "cas" and not facts.change:
            shutil.copytree(source.folder, scratch, dirs_exist_ok=True)
            latency = _latency(loaded, facts)
        else:
            latency = _save(scratch, loaded, facts)
            if form == "transformers":
                more = stock.tokenizer_warnings(scratch, loaded.lexicon)
                facts = replace(facts, warnings=facts.warnings + more)
            (scratch / "README.md").write_text(model_card(loaded, facts, latency), "utf-8")
        size = sum(file.stat().st_size for file in scratch.iterdir())
        if not replaces:
            check_new_folder(request.out)
    return _view(request.out, loaded, facts, Serving(latency_seconds=latency, size_bytes=size))


def _converted(
    source: _Source, request: schemas.ExportRequest, facts: Facts
) -> tuple[Loaded, Facts]:
    """The model that is to be written. If it scores differently, the facts say by how much."""
    loaded, model = source.loaded, source.loaded.model
    was = model.spec.architecture.precision
    precision, is_stock, changes = request.precision or was, facts.format == "transformers", []
    if is_stock:
        changes += ["the blend is left out"] * (model.blend is not None)
        changes += ["the head is folded into a plain softmax"] * stock.needs_folding(model)
    if precision != model.precision and (precision != was or is_stock or not _is_scored(source)):
        changes.append(f"the weights are in {precision}")
    texts = texts_for(loaded, source.study, request.data) if changes else None
    before = texts and texts.figures(model)
    if is_stock:
        set_precision(model, "float32")
        loaded = replace(
            loaded, model=stock.plain_model(model, texts.train if texts else None, precision)
        )
    else:
        set_precision(model, precision)
        architecture = replace(model.spec.architecture, target="cas")
        model.spec = replace(model.spec, architecture=architecture)
    if not (texts and before):
        return loaded, facts
    after, best = texts.figures(loaded.model), source.best
    if best and texts.is_own:
        blend = best.blend if loaded.model.blend else None
        best = replace(best, valid=after, test=None, old_text=None, blend=blend)
    change = Change(text=texts.name, before=before, after=after)
    return loaded, replace(facts, best=best, change=change, changes=tuple(changes))


def _is_scored(source: _Source) -> bool:
    """A finished study's figures are of its rounded weights, and a trial's are not."""
    return source.best is not None and source.best.is_scored


def _save(folder: Path, loaded: Loaded, facts: Facts) -> float:
    """Returns its latency."""
    if facts.format == "onnx":
        from cas.export.onnx.graph import save_onnx

        return save_onnx(folder, loaded)
    (stock.save_stock if facts.format == "transformers" else save_export)(folder, loaded)
    return _latency(loaded, facts)


def _latency(loaded: Loaded, facts: Facts) -> float:
    known = facts.best.serving.latency_seconds if facts.best and not facts.change else None
    return known or latency_seconds(loaded.model)


def _view(out: Path, loaded: Loaded, facts: Facts, serving: Serving) -> schemas.Converted:
    study, warnings = facts.study, list(facts.warnings)
    is_known = (
        facts.best is not None and not facts.best.serving.meets(study.settings.limits)
        if study
        else False
    )
    if study and not serving.meets(limits := study.settings.limits) and not is_known:
        warnings.append(
            f"This export takes {format_serving(limited(serving, limits))}, where the study's "
            f"limit was {format_serving(limits)}."
        )
    shared = {
        "out": out,
        "format": facts.format,
        "precision": loaded.model.spec.architecture.precision,
        "unit": loaded.lexicon.conventions.unit,
        "change": facts.change,
        "warnings": warnings,
    }
    if study and facts.best:
        best = replace(facts.best, serving=serving)
        return schemas.Exported.of(best, study=study.name, **shared)
    return schemas.Converted.model_validate(shared | asdict(serving))
