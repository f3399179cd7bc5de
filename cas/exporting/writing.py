"""Exporting: from a study or an export, to any format and precision, with a card."""

import shlex
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from cas.controller.planning.limits import format_serving, limited
from cas.errors import InputError
from cas.exporting import card
from cas.exporting.arpa.export import save_arpa
from cas.exporting.converting import Source, convert
from cas.exporting.folder import load_export, save_export, spec_without_paths
from cas.exporting.names import resolve_model
from cas.exporting.onnx import check_extra
from cas.exporting.study import only_export, read_best, retrying, trial_as_best
from cas.exporting.transformers_format import save_transformers
from cas.model.evaluation import probe_for_leaks
from cas.model.latency import latency_seconds
from cas.outputs import check_folder, output_folder
from cas.pretrained.hub import ALIASES, is_export
from cas.records.metrics import ServingCost
from cas.records.studies import Study, Training, Written
from cas.schemas.models import ArpaExport, Converted, Exported
from cas.schemas.requests import ExportRequest
from cas.store.folder import describe_export, exported_files, is_exported
from cas.store.studies import Studies, open_studies


def export_model(
    request: ExportRequest, storage: str | None = None, *, is_study: bool = False
) -> Converted | ArpaExport:
    """A study may be running. With `is_study`, the name is never taken for a folder."""
    check_folder(request.out)
    if request.format == "onnx":
        check_extra()
    with open_studies(storage) as studies:
        source = None if is_study else _folder_named(studies, request.model, request.trial)
        if source is None:
            source = retrying(studies, request.model, partial(_of_study, studies, request.trial))
    with output_folder(request.out) as scratch:
        if request.format == "arpa":
            return save_arpa(scratch, source, request)
        return _write(scratch, source, request)[0]


def export_trained(study: Study) -> Training:
    """Write a study of `cas train` to its `--out`, where only its own last export may stand."""
    training = study.settings.training
    assert training
    request = ExportRequest(model=study.name, out=training.out)
    with output_folder(training.out, exported_files(study)) as scratch:
        written = _write(scratch, _of_checkpoint(study), request)[1]
        return replace(training, exported=describe_export(scratch), written=written)


def _folder_named(studies: Studies, name: str, trial: int | None) -> Source | None:
    """None if the name stands for a study, in the order of `resolve_model`.

    But only a study has trials, and a study's own export in another format does not hide it.
    """
    study, folder = studies.find(name), Path(name).expanduser().resolve()
    maker = next((each for each in studies.all() if _wrote(each, folder)), None)
    if study and trial is not None:
        return None
    if maker and maker.settings.target != "cas":
        if maker.name == name:
            return None
        if not study:
            remedy = f"Name the study that made it: cas export {shlex.quote(maker.name)} DIR"
            raise _other_format(name, maker.settings.target, remedy)
    found = resolve_model(name, studies.find)
    if found is None and name in ALIASES:
        raise InputError(f"{name} is an untuned base. Train it with `cas train --base {name}`.")
    if not isinstance(found, Path):
        return None
    if not is_export(folder):
        remedy = "Name the study that it came from, which `cas status` lists, or train it first."
        if study:
            remedy = (
                "It hides the study of the same name: rename it, or run this from another folder."
            )
        raise _other_format(name, "transformers", remedy)
    if trial is not None:
        raise InputError(f"{name} is one model: --trial chooses among a study's.")
    return _of_folder(folder, maker if maker and only_export(maker) else None)


def _wrote(study: Study, folder: Path) -> bool:
    training = study.settings.training
    return training is not None and training.out.resolve() == folder and is_exported(study)


def _other_format(name: str, form: str, remedy: str) -> InputError:
    return InputError(
        f"{name} holds a model in the {form} format, which cannot be exported again. {remedy}"
    )


def _of_study(studies: Studies, trial: int | None, study: Study) -> Source:
    if trial is not None and not (study.best and trial == study.best.trial):
        return _of_checkpoint(replace(study, best=trial_as_best(studies, study, trial)))
    folder = only_export(study)
    return _of_folder(folder, study) if folder else _of_checkpoint(study)


def _of_checkpoint(study: Study) -> Source:
    """A finished study is scored in its final precision, and a trial in float32."""
    loaded, base, best = read_best(study, "cpu")
    loaded.model.spec = spec_without_paths(loaded.model.spec)
    history = card.study_history(study, best, base, loaded)
    scored_in = best.architecture.precision if best.is_scored else "float32"
    return Source(loaded=loaded, history=history, scored_in=scored_in, study=study, best=best)


def _of_folder(folder: Path, study: Study | None) -> Source:
    loaded, best = load_export(folder), study.best if study else None
    loaded.model.spec = spec_without_paths(loaded.model.spec)
    history, scored_in = card.card_history(folder, loaded), loaded.model.precision
    if study and best:  # Only the card has the base's revision, once the study's files are gone.
        recorded = card.study_history(study, best, None, loaded)
        history = replace(recorded, origin=history.origin | recorded.origin)
    return Source(loaded=loaded, history=history, scored_in=scored_in, study=study, best=best)


def _write(folder: Path, source: Source, request: ExportRequest) -> tuple[Converted, Written]:
    """Returns what the user is told, and what a study keeps of that."""
    form = request.format or source.loaded.model.spec.architecture.target
    assert form != "arpa"
    probe_for_leaks(source.loaded.model)
    made = convert(source, request, form)
    loaded, best, warnings = made.loaded, made.best, list[str]()
    latency = best.serving.latency_seconds if best else None
    if form == "onnx":
        check_extra()
        from cas.exporting.onnx.graph import save_onnx

        latency = save_onnx(folder, loaded)
    elif form == "transformers":
        warnings = save_transformers(folder, loaded)
    else:
        save_export(folder, loaded)
    latency = latency or latency_seconds(loaded.model)
    history = replace(made.history, notices=(*made.history.notices, *warnings))
    (folder / card.CARD_FILE).write_text(card.model_card(loaded, form, history, latency), "utf-8")
    size = sum(file.stat().st_size for file in folder.iterdir())
    serving = ServingCost(latency_seconds=latency, size_bytes=size)
    best = best and replace(best, serving=serving)
    warnings = _warnings(source, made, serving) + warnings
    shared = {
        "out": request.out,
        "format": form,
        "precision": loaded.model.spec.architecture.precision,
        "unit": loaded.lexicon.conventions.unit,
        "change": made.change,
        "warnings": warnings,
    }
    written = Written(best=best, change=made.change, warnings=tuple(warnings))
    if source.study and best:
        return Exported.of(best, study=source.study.name, **shared), written
    return Converted.model_validate(shared | asdict(serving)), written


def _warnings(source: Source, made: Source, serving: ServingCost) -> list[str]:
    """The study's own, and any about a limit or about rare phrases that nobody asked to keep."""
    warnings, is_public = [], False
    if study := source.study:
        warnings, limits = list(study.warnings or ()), study.settings.limits
        is_public = study.settings.public_text or study.settings.data.is_named
        if source.best and source.best.serving.meets(limits) and not serving.meets(limits):
            warnings.append(
                f"This export takes {format_serving(limited(serving, limits))}, where the study's "
                f"limit was {format_serving(limits)}."
            )
    if (blend := made.loaded.model.blend) is not None and not (blend.private or is_public):
        warnings.append(card.HOLDS_EVERY_PHRASE)
    return warnings
