"""Exporting: from a study or an export, to any format and precision, with a card."""

from dataclasses import asdict, replace
from pathlib import Path

from cas.controller.planning.limits import format_serving, limited
from cas.exporting import transformers_format as stock
from cas.exporting.card import CARD_FILE, HOLDS_EVERY_PHRASE, model_card
from cas.exporting.converting import Conversion, convert
from cas.exporting.folder import save_export
from cas.exporting.onnx import check_extra
from cas.exporting.source import Source, named_source, study_source, trained_source
from cas.exporting.study import read_best
from cas.model.evaluation import probe_for_leaks
from cas.model.latency import latency_seconds
from cas.outputs import check_folder, output_folder
from cas.records.metrics import ServingCost
from cas.records.studies import Study, Training
from cas.schemas.models import Converted, Exported
from cas.schemas.requests import ExportRequest
from cas.store.folder import describe_export, exported_files
from cas.store.studies import open_studies
from cas_spaces.coordinates.target import Format


def export_model(
    request: ExportRequest, storage: str | None = None, *, is_study: bool = False
) -> Converted:
    """A study may be running. With `is_study`, the name is never taken for a folder."""
    check_folder(request.out)
    if request.format == "onnx":
        check_extra()
    with open_studies(storage) as studies:
        source = (study_source if is_study else named_source)(studies, request.model, request.trial)
    with output_folder(request.out) as scratch:
        return _write(scratch, source, request)


def export_trained(study: Study) -> Training:
    """Write a study of `cas train` to its `--out`, where only its own last export may stand."""
    training = study.settings.training
    assert training
    request = ExportRequest(model=study.name, out=training.out)
    with output_folder(training.out, exported_files(study)) as scratch:
        _write(scratch, trained_source(study, read_best(study, "cpu")), request)
        return replace(training, exported=describe_export(scratch))


def _write(folder: Path, source: Source, request: ExportRequest) -> Converted:
    form = request.format or source.loaded.model.spec.architecture.target
    if form == "onnx":
        check_extra()
    probe_for_leaks(source.loaded.model)
    made = convert(source, request, form)
    latency, warnings = _save(folder, made, form)
    history = replace(made.history, notices=made.history.notices + warnings)
    (folder / CARD_FILE).write_text(model_card(made.loaded, form, history, latency), "utf-8")
    size = sum(file.stat().st_size for file in folder.iterdir())
    serving = ServingCost(latency_seconds=latency, size_bytes=size)
    shared = {
        "out": request.out,
        "format": form,
        "precision": made.loaded.model.spec.architecture.precision,
        "unit": made.loaded.lexicon.conventions.unit,
        "change": made.change,
        "warnings": [
            *_study_warnings(source, serving),
            *warnings,
            *_privacy_warnings(source, made),
        ],
    }
    if source.study and made.best:
        best = replace(made.best, serving=serving)
        return Exported.of(best, study=source.study.name, **shared)
    return Converted.model_validate(shared | asdict(serving))


def _save(folder: Path, made: Conversion, form: Format) -> tuple[float, tuple[str, ...]]:
    """Returns the latency, and any warnings about the files."""
    loaded, warnings = made.loaded, tuple[str, ...]()
    if form == "onnx":
        from cas.exporting.onnx.graph import save_onnx

        return save_onnx(folder, loaded), warnings
    if form == "transformers":
        stock.save_stock(folder, loaded)
        warnings = stock.tokenizer_warnings(folder, loaded.lexicon)
    else:
        save_export(folder, loaded)
    known = made.best and made.best.serving.latency_seconds
    return known or latency_seconds(loaded.model), warnings


def _study_warnings(source: Source, serving: ServingCost) -> list[str]:
    """With one for a limit that the study's model met, and its export does not."""
    if not (source.study and source.best):
        return []
    warnings, limits = list(source.study.warnings or ()), source.study.settings.limits
    if source.best.serving.meets(limits) and not serving.meets(limits):
        warnings.append(
            f"This export takes {format_serving(limited(serving, limits))}, where the study's "
            f"limit was {format_serving(limits)}."
        )
    return warnings


def _privacy_warnings(source: Source, made: Conversion) -> list[str]:
    """A blend from before --public-text keeps rare phrases, though nobody asked for that."""
    blend, settings = made.loaded.model.blend, source.study.settings if source.study else None
    is_public = settings and (settings.public_text or settings.data.is_named)
    return [HOLDS_EVERY_PHRASE] if blend is not None and not (blend.private or is_public) else []
