"""Storing requests as studies, and stopping and deleting them."""

import re
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import count, dropwhile
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from cas.controller.budget import format_budget, parse_budget
from cas.controller.planning.bases import AUTO
from cas.controller.reporting.comparing import seed_name
from cas.controller.search.strategies import strategy_named
from cas.data.in_memory import json_lines
from cas.errors import CasError, ConflictError, InputError, about
from cas.exporting.onnx import check_extra
from cas.outputs import check_folder
from cas.pretrained.hub import lasting_name
from cas.records.plans import Budget
from cas.records.studies import Hardware, Settings, Start, Study, Training
from cas.schemas.requests import NewStudy, ResumeRequest, StudyRequest, TrainRequest
from cas.store.cleanup import clean_up_after
from cas.store.folder import folder_of
from cas.store.locks import Held
from cas.store.studies import Studies, being_run, starting
from cas_spaces.architecture import parse_flags
from cas_spaces.coordinates import COORDINATES
from cas_spaces.space import PRESETS, load_space

_STOP_SECONDS = 45
_HARDWARE = {"device", "workers", "ray_address"}


def settings_for(request: StudyRequest, cwd_counts: bool = True) -> Settings:
    """Refuses whatever can be seen to be wrong without reading the text or the base.

    Without `cwd_counts`, a folder here cannot stand for a Hub id of the same name.
    """
    training, target = None, request.target
    if request.out:
        check_folder(request.out)
        target = parse_flags(request.flags).get("target", target)
        training = Training(out=request.out.resolve(), flags=request.flags)
    if target == "onnx":
        check_extra()
    data = request.data_spec.absolute()
    strategy, named = strategy_named(request.strategy), lasting_name if cwd_counts else str
    teacher = request.teacher or (strategy.teacher if not training else "none")
    return Settings(
        bases=tuple(dict.fromkeys(map(named, request.bases))),
        data=data,
        old_data=request.old_data_spec and request.old_data_spec.absolute(),
        corpus=Path(data.paths[0]).name,
        strategy="train" if training else request.strategy,
        space=load_space(request.space or strategy.space),
        seed=request.seed,
        steps=request.steps,
        hardware=Hardware(**request.model_dump(include=_HARDWARE)),
        training=training,
        blend=request.blend == "auto" and strategy.blends and target != "transformers",
        public_text=request.public_text or data.is_named,
        train_on_valid=request.train_on_valid,
        teacher=teacher if teacher == "none" else named(teacher),
        window=request.window,
        select=_measure_name(request.select),
        tune_on=_lists_file(request) if request.select == "wer" else None,
        keep_trials=request.keep_trials,
        limits=request.limits,
        target=target,
    )


def _measure_name(select: object) -> str | None:
    """None for perplexity."""
    if not callable(select):
        return "wer" if select == "wer" else None
    return getattr(select, "__name__", type(select).__name__).strip("<>")


def _lists_file(request: StudyRequest) -> str:
    """They are read once, so every trial is measured on the same, whatever becomes of the files."""
    from cas.inference.rescore.lists import read_lists

    refs = Path(request.tune_refs) if request.tune_refs else None
    with about("tune_on"):
        lists = read_lists(request.tune_on or (), None, refs, for_tuning=True)
    needed: dict[str, Any] = {"ref": True, "hyps": {"__all__": {"text", "score"}}}
    return str(json_lines("lists.jsonl", (each.model_dump(include=needed) for each in lists)))


def request_of(study: Study) -> dict[str, Any]:
    """The keys of a request that would give this study's settings, where they are not the usual."""
    settings, limits = study.settings, study.settings.limits
    strategy = "start" if settings.training else settings.strategy
    asked = {
        **settings.data.as_keywords(),
        "unit": settings.data.unit,
        "study": study.name,
        "base": AUTO if settings.choice else ",".join(dict.fromkeys(settings.bases)),
        "budget": format_budget(study.budget),
        "data": settings.data.paths,
        "old_data": settings.old_data.paths if settings.old_data else (),
        "strategy": strategy,
        "teacher": None
        if settings.teacher == strategy_named(strategy).teacher
        else settings.teacher,
        "space": next((each for each in PRESETS if load_space(each) == settings.space), None),
        "blend": "auto" if settings.blend else "none",
        "public_text": settings.public_text and not settings.data.is_named,
        "max_latency": limits.latency_seconds and f"{1e3 * limits.latency_seconds:g}ms",
        "max_size": limits.size_bytes and f"{limits.size_bytes / 1e6:g}MB",
        **{key: getattr(settings, key) for key in ("target", "seed", "steps", "window")},
        "select": "wer" if settings.tune_on else "perplexity",
        "train_on_valid": settings.train_on_valid,
        "keep_trials": settings.keep_trials,
        **{key: getattr(settings.hardware, key) for key in ("device", "workers")},
    }
    if settings.seeds and not study.plan:  # None of them has begun.
        asked |= {"study": _stem(study), "seed": 0, "seeds": settings.seeds}
    usual = {key: field.default for key, field in NewStudy.model_fields.items()}
    return {key: value for key, value in asked.items() if value != usual[key] or key == "base"}


def training_request(studies: Studies, request: TrainRequest) -> StudyRequest:
    """`like` lends its best architecture, less the recipe, which suited its own text and budget."""
    base, lent = request.base, {}
    if (like := request.like) is not None:
        if (best := (lender := studies.get(like)).best) is None:
            raise InputError(f"The study {like!r} has found nothing yet: no trial has been scored.")
        own = (each for each in COORDINATES.values() if not each.is_recipe)
        lent = {each.keyword: each.format(best.architecture) for each in own}
        base = base or _base_of(studies, lender)
    if not base:
        raise InputError("Say what to train: give --base, or --like with a study's name.")
    given = {key: value for key, value in (request.model_extra or {}).items() if value is not None}
    shared = request.model_dump(include={*TrainRequest.model_fields} - {"like", "base"})
    return StudyRequest.of(**shared, base=base, flags=lent | given)


def _base_of(studies: Studies, study: Study) -> str:
    """That of its best trial. A model of CAS's that is gone must not be looked for on the Hub."""
    assert study.best and study.plan
    name = study.best.architecture.base
    was_ours = any(each.traits.earlier for each in study.plan.bases if each.start.base == name)
    is_folder = Path(name).is_absolute()
    is_gone = not Path(name).is_dir() if is_folder else was_ours and not studies.find(name)
    if is_gone:
        raise InputError(
            f"{study.name!r} went on from the {'folder' if is_folder else 'study'} {name!r}, which "
            f"is gone. Give --base another model, such as {study.name!r} itself."
        )
    return name


def new_key() -> str:
    return uuid.uuid4().hex[:16]


def create(
    studies: Studies, name: str | None, budget: Budget, settings: Settings, key: str
) -> Study:
    """The caller holds a lock of `key`."""
    with studies.database.locks.waiting_for("naming"):
        name = name or _unused_name(settings, studies.names())
        studies.check_name_is_free(name)
        if studies.find(name):
            discard(studies, name)
        _check_out_is_free(studies, settings)
        start = Start(after="stopped", hardware=settings.hardware, data=settings.data)
        columns = {"budget_kind": budget.kind, "total_seconds": budget.seconds}
        return studies.create(name, key, start, settings=settings, **columns)


def _check_out_is_free(studies: Studies, settings: Settings) -> None:
    """The folder of a running `cas train` is still empty, but it is spoken for."""
    for other in studies.all() if settings.training else ():
        own, theirs = settings.training, other.settings.training
        if own and theirs and other.active and own.out == theirs.out:
            raise InputError(
                f"The study {other.name!r} is training into {own.out}. Name another folder."
            )


def for_each_seed(studies: Studies, request: StudyRequest) -> list[StudyRequest]:
    """A name that is taken is refused now, and not after hours."""
    if not (seeds := request.seeds):
        return [request]
    taken = {name.rpartition("-seed")[0] for name in studies.names()} | set(studies.names())
    stem = request.study or _unused_name(settings_for(request), taken)
    for seed in seeds:
        studies.check_name_is_free(seed_name(stem, seed))
    each = ({"study": seed_name(stem, seed), "seed": seed, "seeds": None} for seed in seeds)
    return [request.model_copy(update=changes) for changes in each]


def create_sibling(studies: Studies, first: Study, seed: int, key: str) -> Study:
    """As `first` was when it was stored, with another seed. The caller holds a lock of `key`."""
    left = tuple(dropwhile(lambda each: each != seed, first.settings.seeds))
    settings = replace(first.settings, seed=seed, seeds=left)
    return create(studies, seed_name(_stem(first), seed), first.budget, settings, key)


def _stem(study: Study) -> str:
    return study.name.removesuffix(seed_name("", study.settings.seed))


def _unused_name(settings: Settings, taken: Collection[str]) -> str:
    kind = ["train"] if settings.training else []
    parts = [*kind, Path(settings.bases[0]).name, Path(settings.corpus).stem]
    stem = re.sub(r"[^\w.-]+", "-", "-".join(part[:40] for part in parts)).strip("-.") or "study"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name not in taken)


@contextmanager
def holding(studies: Studies, name: str) -> Iterator[tuple[Study, Held]]:
    """A study that no one else is running, and its lock."""
    if (study := studies.get(name)).active:
        raise being_run(study)
    with studies.driving(study.key) as held:
        latest = studies.get(name)
        # Under our own lock, what a dead driver left would read as active.
        yield replace(latest, state=study.state) if latest.active else latest, held


def ask_to_resume(
    studies: Studies, study: Study, request: ResumeRequest, select: object = None
) -> Study:
    """Added time is of the study's own kind: an hour added to a GPU budget is one GPU-hour."""
    settings = study.settings
    if settings.training and study.state == "finished":
        raise ConflictError(
            f"{study.name!r} has finished, and its weights are only in {settings.training.out}. "
            "To train them further, give that folder to `cas train` as its --base."
        )
    function = None if settings.tune_on else settings.select
    if (_measure_name(select) if callable(select) else select) != function:
        raise InputError(
            f"{study.name!r} selects by the function {function}, which is not stored. Give it "
            f"again, in Python: cas.resume({study.name!r}, select=...)."
            if function
            else f"{study.name!r} was not started with a function: leave out select."
        )
    changes = request.model_dump(include=_HARDWARE, exclude_none=True)
    hardware = replace(settings.hardware, **changes)
    if hardware.ray_address == "local":
        hardware = replace(hardware, ray_address=None)
    added = parse_budget(request.add_budget).seconds if request.add_budget else 0
    data = replace(settings.data, paths=request.data).absolute() if request.data else settings.data
    after = study.state if study.plan else "stopped"
    start = Start(after=after, added_seconds=added, hardware=hardware, data=data)
    studies.update(study, **starting(start))
    return replace(study, **starting(start))


def withdraw(studies: Studies, study: Study, error: str | None, key: str | None = None) -> None:
    """Undo a start that has not got as far as running. The caller holds the study's lock."""
    with suppress(sa.exc.OperationalError):
        if start := studies.get(study.name).start:
            state = start.after if study.plan else "failed"
            settings = replace(study.settings, refused_key=None if study.plan else key)
            studies.update(study, state=state, start=None, error=error, settings=settings)


def stop(studies: Studies, name: str) -> Study:
    """Ask the study's driver to stop, wherever it runs, and wait until it has."""
    if (study := studies.get(name)).active:
        studies.update(study, stop_requested=True)
    deadline = time.monotonic() + _STOP_SECONDS
    while studies.is_driven(study):  # Also while the driver of one that has just ended lets go.
        if time.monotonic() > deadline:
            raise CasError(
                f"The study has been asked to stop, but {study.driver} has not answered. "
                "Ending that process loses no finished trial."
            )
        time.sleep(0.1)
    return studies.get(name)


def delete(studies: Studies, name: str) -> None:
    """Remove the study, and the cached text and weights that no other study uses."""
    clean_up_after(discard(studies, name), studies.all())


def discard(studies: Studies, name: str) -> Study:
    """Remove only its records and checkpoints. An active study is refused."""
    with holding(studies, name) as (study, _):
        remove(studies, study)
    return study


def remove(studies: Studies, study: Study) -> None:
    """For the holder of its lock."""
    if study.plan:
        from cas.store.optuna_record import OptunaRecord  # `cas stop` should not wait for Optuna.

        with closing(OptunaRecord(studies.database, study.name)) as record:
            record.delete()
    folder_of(study).delete()
    studies.delete(study)
