"""From a request to a plan: pruning the bases, timing the workers, and fitting the budget."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cas.controller.budget import Meter, TimeLeft
from cas.controller.planning.front import plan_with_front
from cas.controller.planning.limits import format_serving, limited
from cas.controller.planning.plan import check_affordable, extended_plan, lacking_seconds
from cas.controller.planning.shapes import MOST_CONTENDERS, SMALLER_SHARES
from cas.controller.policy import POLICY
from cas.controller.search.state import best_trial
from cas.controller.search.strategies import strategy_of
from cas.data.text import Corpus
from cas.errors import InputError, about
from cas.exporting.as_base import Database
from cas.files import home
from cas.pretrained.base import Base
from cas.progress import Observer
from cas.records.metrics import ServingCost
from cas.records.plans import Plan, Workload
from cas.records.studies import Settings, Shape, Study
from cas.records.trials import Trial
from cas.run.choosing import Chooser
from cas.run.preparation import prepare
from cas.run.teaching import plan_teacher
from cas.schemas.plans import Plan as PlanView
from cas.store.folder import StudyFolder, folder_of
from cas_spaces.architecture import Architecture, parse_flags
from cas_spaces.coordinates import COORDINATES
from cas_workers.executors.interface import Executor
from cas_workers.jobs import JobInputs, MeasureJob, ShapeJob

_log = logging.getLogger("cas")
_EXPORT_BYTES_PER_SECOND = 2e8
"""Measured, for `cas train` to read its weights and write them as an export."""

Planned = tuple[Settings, list[JobInputs], Plan, Corpus]


@dataclass(frozen=True, slots=True)
class Planner:
    executor: Executor
    meter: Meter
    observer: Observer

    def first(self, asked: Settings, folder: StudyFolder | None, database: Database) -> Planned:
        """For a new study. If the plan refuses what `--base auto` chose, a smaller is tried."""
        executor, meter, observer = self.executor, self.meter, self.observer
        choose = Chooser(executor, meter, observer)
        shape = partial(self._shaped, folder) if folder and needs_shaping(asked) else None
        while True:
            try:
                settings, inputs, corpus = prepare(
                    asked, folder, meter, observer, database, executor.machine, choose, shape
                )
                plan = self._first_plan(settings, inputs)
            except InputError as refusal:
                choose.refused(refusal)
            else:
                plan = plan_teacher(settings.teacher, plan, corpus, executor, meter)
                _check_disk(plan, settings.keep_trials)
                observer.planned(PlanView.of(plan, settings.keep_trials))
                return settings, inputs, plan, corpus
            if folder:
                folder.drop_bases()

    def resumed(self, study: Study, asked: Settings, trials: Sequence[Trial]) -> Planned:
        """For a `study` that has a plan. It is timed again only on other hardware."""
        assert study.plan and study.start
        plan, folder, budget = study.plan, folder_of(study), self.meter.budget
        settings, inputs, corpus = prepare(asked, folder, self.meter, self.observer)
        self.observer.doing("Starting the workers")
        has_same_device = self.executor.pool.gpus == plan.bases[0].workload.gpu
        if not has_same_device or settings.hardware != study.settings.hardware:
            timed = self._workloads(settings, inputs)
            bases, smaller = (
                tuple(replace(base, workload=timed[settings.place_of(base.start)]) for base in own)
                for own in (plan.bases, plan.smaller)
            )
            plan = replace(plan, bases=bases, smaller=smaller)
        left = self._time_left(settings, plan.bases[0].workload)
        if study.start.after in ("finished", "failed"):
            best, strategy = best_trial(trials, folder.checkpoints()), strategy_of(settings)
            plan = extended_plan(plan, best, len(trials), strategy, settings.space, budget, left)
            with about("budget"):
                check_affordable(plan, budget.seconds - study.spent_seconds)
            plan = plan_teacher(settings.teacher, plan, corpus, self.executor, self.meter)
            self.observer.planned(PlanView.of(plan, settings.keep_trials))
        elif plan.steps or settings.training:  # The driver extends any other, between two rounds.
            plan = replace(plan, budget=budget)
        return settings, inputs, plan, corpus

    def _first_plan(self, settings: Settings, inputs: Sequence[JobInputs]) -> Plan:
        self.observer.doing("Starting the workers")
        workloads = self._workloads(settings, inputs)
        left = self._time_left(settings, workloads[0])
        roles = [shape.role for shape in settings.shapes]
        smaller = [each for each, role in zip(workloads, roles, strict=False) if role == "smaller"]
        workloads = [each for each in workloads if each not in smaller]
        plan = self._divided(settings, workloads, smaller, left)
        while settings.limits and plan.bases[1:] and lacking_seconds(plan) > 0:
            plan = self._divided(settings, workloads[: len(plan.bases) - 1], [], left)
        _check_memory(plan)
        _check_disk(plan, settings.keep_trials)
        with about("budget"):
            check_affordable(plan, plan.budget.seconds)
        return plan

    def _divided(
        self, settings: Settings, bases: list[Workload], smaller: list[Workload], left: TimeLeft
    ) -> Plan:
        terms = strategy_of(settings), settings.space, self.meter.budget, left, settings.steps
        return plan_with_front(bases, smaller, *terms)

    def _workloads(self, settings: Settings, inputs: Sequence[JobInputs]) -> list[Workload]:
        group = self.executor.group
        self.observer.doing("Measuring throughput")
        alone = (measured(each, settings, self.executor) for each in inputs)
        return [replace(each, training_speed=group * each.training_speed) for each in alone]

    def _time_left(self, settings: Settings, workload: Workload) -> TimeLeft:
        """Once the meter has been told of any data-parallel group, and of any export to come."""
        meter, pool, group = self.meter, self.executor.pool, self.executor.group
        if meter.budget.kind == "device" and not pool.gpus:
            _log.warning(
                "No GPU is in use, so this machine counts as one device: the budget is %.3g hours "
                "of wall time, and buys far less training than it would on a GPU.",
                meter.budget.seconds / 3600,
            )
        meter.hold(1, group=pool.devices(group))
        if settings.training:
            meter.reserved_seconds = 1 + 4 * workload.traits.parameters / _EXPORT_BYTES_PER_SECOND
        return self.executor.groups.time_left(meter)

    def _shaped(
        self, folder: StudyFolder, settings: Settings, whole: Sequence[JobInputs]
    ) -> tuple[Settings, list[Base]]:
        """With a base in `folder` for each shape. A limit that none can meet is refused."""
        limits = settings.limits
        shapes, conventions, bases, least = list[Shape](), [], list[Base](), list[ServingCost]()
        task = "Finding the shapes that meet the limits" if limits else "Pruning the base"
        self.observer.doing(task)
        seconds = math.inf if settings.steps else self.meter.wall_seconds_left()
        for inputs in whole:
            contenders = max(1, MOST_CONTENDERS // len(whole))
            places = range(len(bases), len(bases) + contenders + len(SMALLER_SHARES))
            settled, tokens, has_time = (
                self._unlimited(settings, inputs) if limits else (_settled(settings), 0, False)
            )
            job = ShapeJob(
                inputs=inputs,
                settled=settled,
                trains_long=tokens > POLICY.shift_tokens,
                races=has_time or tokens > POLICY.shape_race_tokens,
                space=settings.space,
                limits=limits,
                blend=settings.blend,
                seen_bytes=folder.seen_bytes if settings.target == "cas" else 0,
                seconds=POLICY.pruning_share * seconds / len(whole),
                searches=strategy_of(settings).searches,
                contenders=contenders,
                smaller=not shapes,
                folders=tuple(map(folder.base, places)),
            )
            report = self.executor.answer(job)
            least.append(report.serving)
            shapes += report.shapes
            for shape, path in zip(report.shapes, job.folders, strict=False):
                bases.append(base := Base(inputs.base.name, path))
                is_pruned = shape.architecture.is_pruned
                conventions.append(base.manifest.conventions if is_pruned else inputs.conventions)
        if not shapes:
            nearest = limited(min(least, key=lambda each: max(each.against(limits))), limits)
            raise InputError(
                f"No model pruned from {' or '.join(settings.bases)} can keep to "
                f"{format_serving(limits)}. The least that can be met here is "
                f"{format_serving(nearest, up=True)}: raise the limit, or choose a smaller base."
            )
        if settings.old_data and any(shape.architecture.is_pruned for shape in shapes):
            raise InputError(
                "The base has to be pruned, so it has no perplexity before: leave out --old-data."
            )
        settings = replace(settings, bases=tuple(base.name for base in bases))
        return replace(settings, conventions=tuple(conventions), shapes=tuple(shapes)), bases

    def _unlimited(self, settings: Settings, inputs: JobInputs) -> tuple[dict[str, Any], int, bool]:
        """With no limit: the first architecture's layers, its tokens, and if time is to spare."""
        workload, settled = measured(inputs, settings, self.executor), _settled(settings)
        plan = self._divided(settings, [workload], [], self.executor.pool.time_left(self.meter))
        start = settings.space.nearest(replace(plan.bases[0].start, **settled), workload.traits)
        names = (name for each in COORDINATES.values() for name in each.serving_fields)
        settled |= {name: getattr(start, name) for name in names}
        return settled, plan.bases[0].tokens, bool(settings.steps) or plan.bases[0].is_text_limited


def _settled(settings: Settings) -> dict[str, Any]:
    """The fields that the request fixes before any training, where they are not the default."""
    training = settings.training
    given = parse_flags(training.flags) if training else {"target": settings.target}
    plain = Architecture(base="", depth=1)
    keys = (each.keyword for each in COORDINATES.values() if not each.is_searched)
    return {key: given[key] for key in keys if key in given and given[key] != getattr(plain, key)}


def needs_shaping(settings: Settings) -> bool:
    return bool(settings.limits or _settled(settings))


def measured(inputs: JobInputs, settings: Settings, executor: Executor) -> Workload:
    """Also the first check that the base's weights fit its configuration."""
    sharing = executor.pool.sharing(executor.group)
    job = MeasureJob(inputs=inputs, sharing=sharing, blend=settings.blend)
    workload = executor.answer(job).workload
    assert workload
    return replace(workload, train_on_valid=settings.train_on_valid)


def _check_memory(plan: Plan) -> None:
    view = PlanView.of(plan)
    memory = min(base.workload.device_memory_bytes for base in plan.bases)
    needs = (
        f"Training needs about {view.memory_bytes / 1e9:.0f} GB of memory, "
        f"and the device has {memory / 1e9:.0f} GB."
    )
    if view.memory_bytes > 3 * memory:
        raise InputError(f"{needs} Choose a smaller base or RNN, freeze more, or use an adapter.")
    if view.memory_bytes > 1.25 * memory:
        _log.warning("%s Expect trials to fail; a smaller base would fit.", needs)


def _check_disk(plan: Plan, keep_trials: bool) -> None:
    view = PlanView.of(plan, keep_trials)
    if view.disk_bytes > (free := shutil.disk_usage(home()).free):
        fewer = " leave out --keep-trials," if keep_trials else ""
        fewer += " give --teacher none," if plan.teaching else ""
        raise InputError(
            f"Checkpoints need about {view.disk_bytes / 1e9:.1f} GB, and {home()} has "
            f"{free / 1e9:.1f} GB free. Make room,{fewer} or set CAS_HOME to a larger disk."
        )
