"""Pruning the bases: as `cas train` was told to, or to meet a limit on latency or size."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from cas.controller.budget import Meter
from cas.controller.planning.limits import MOST_SHAPES, format_serving, limited
from cas.controller.planning.plan import first_plan
from cas.controller.search.strategies import strategy_of
from cas.errors import InputError
from cas.pretrained.base import Base
from cas.progress import Observer
from cas.records.metrics import ServingCost
from cas.records.studies import Settings, Shape
from cas.run.planning import answer, measured
from cas.store.folder import StudyFolder
from cas_spaces.architecture import Architecture, parse_flags
from cas_spaces.coordinates import COORDINATES
from cas_workers.executors.interface import Executor
from cas_workers.jobs import JobInputs, ShapeJob

_RANKING_SHARE = 0.02
_SETTLED = [each.keyword for each in COORDINATES.values() if not each.is_searched]
_DEFAULTS = {field.name: field.default for field in fields(Architecture)}


def _settled(settings: Settings) -> dict[str, Any]:
    given = (
        parse_flags(settings.training.flags) if settings.training else {"target": settings.target}
    )
    return {key: given[key] for key in _SETTLED if given.get(key, _DEFAULTS[key]) != _DEFAULTS[key]}


def needs_shaping(settings: Settings) -> bool:
    return bool(settings.limits or _settled(settings))


def shape_bases(
    settings: Settings,
    whole: Sequence[JobInputs],
    folder: StudyFolder,
    executor: Executor,
    meter: Meter,
    observer: Observer,
) -> tuple[Settings, list[Base]]:
    """With a base in `folder` for each shape. A limit that none can meet is refused."""
    limits = settings.limits
    shapes, conventions, bases, least = list[Shape](), [], list[Base](), list[ServingCost]()
    observer.doing("Finding the shapes that meet the limits" if limits else "Pruning the base")
    for inputs in whole:
        settled = _settled(settings)
        if limits:
            workload = measured(inputs, settings, executor)
            terms = strategy_of(settings), settings.space, meter.budget
            plan = first_plan([workload], *terms, executor.pool.time_left(meter), settings.steps)
            start = plan.bases[0].start
            start = settings.space.nearest(replace(start, **settled), workload.traits)
            settled |= {
                n: getattr(start, n) for c in COORDINATES.values() for n in c.serving_fields
            }
        places = range(len(bases), len(bases) + max(1, MOST_SHAPES // len(whole)))
        job = ShapeJob(
            inputs=inputs,
            device=settings.hardware.device,
            settled=settled,
            space=settings.space,
            limits=limits,
            blend=settings.blend,
            seen_bytes=folder.seen_bytes if settings.target == "cas" else 0,
            ranking_seconds=math.inf
            if settings.steps
            else _RANKING_SHARE * meter.wall_seconds_left(1),
            folders=tuple(map(folder.base, places)),
        )
        report = answer(executor, job)
        least.append(report.serving)
        for shape, path in zip(report.shapes, job.folders, strict=False):
            base = Base(inputs.base.name, path)
            conventions.append(
                base.manifest.conventions if shape.architecture.is_pruned else inputs.conventions
            )
            shapes.append(shape)
            bases.append(base)
    if not shapes:
        raise _unmet(limits, min(least, key=lambda each: max(each.against(limits))), settings)
    if settings.old_data and any(shape.architecture.is_pruned for shape in shapes):
        raise InputError(
            "The base has to be pruned, so it has no perplexity before: leave out --old-data."
        )
    names = tuple(base.name for base in bases)
    return replace(
        settings, bases=names, conventions=tuple(conventions), shapes=tuple(shapes)
    ), bases


def _unmet(limits: ServingCost, least: ServingCost, settings: Settings) -> InputError:
    return InputError(
        f"No model pruned from {' or '.join(settings.bases)} can keep to {format_serving(limits)}. "
        f"The least that can be met here is {format_serving(limited(least, limits), up=True)}: "
        "raise the limit, or choose a smaller base."
    )
