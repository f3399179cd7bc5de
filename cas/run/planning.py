"""Measuring the workers, and making a plan that fits the budget and the machine."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cas.controller.budget import Meter
from cas.controller.planning.plan import (
    check_affordable,
    extended_plan,
    first_plan,
    lacking_seconds,
)
from cas.controller.search.state import best_trial
from cas.controller.search.strategies import strategy_of
from cas.errors import CasError, InputError, about
from cas.files import home
from cas.progress import Observer
from cas.records.plans import Machine, Plan, Workload
from cas.records.studies import Hardware, Settings
from cas.records.trials import Trial
from cas.schemas.plans import Plan as PlanView
from cas_workers.executors.interface import Executor
from cas_workers.jobs import Job, JobInputs, MeasureJob, Report

_log = logging.getLogger("cas")
_EXPORT_BYTES_PER_SECOND = 2e8
"""Measured, for `cas train` to read its weights and write them as an export."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Earlier:
    """What a study that is resumed has done so far."""

    plan: Plan
    trials: Sequence[Trial]
    checkpoints: frozenset[int]
    hardware: Hardware
    has_ended: bool
    """Whether that plan has been carried out, so that another is needed."""
    spent_seconds: float


def make_plan(
    settings: Settings,
    inputs: Sequence[JobInputs],
    executor: Executor,
    meter: Meter,
    observer: Observer,
    earlier: Earlier | None = None,
) -> Plan:
    workloads = _workloads(settings, inputs, executor, observer, earlier)
    pool, budget = executor.pool, meter.budget
    if budget.kind == "device" and not pool.gpus:
        _log.warning(
            "No GPU is in use, so this machine counts as one device: the budget is %.3g hours of "
            "wall time, and buys far less training than it would on a GPU.",
            budget.seconds / 3600,
        )
    if executor.group > 1:
        meter.hold(1, group=pool.devices(executor.group))
        pool = replace(pool, workers=1)
    if settings.training:
        meter.reserved_seconds = 1 + 4 * workloads[0].traits.parameters / _EXPORT_BYTES_PER_SECOND
    terms = strategy_of(settings), settings.space, budget, pool.time_left(meter)
    if earlier is None:
        plan = first_plan(workloads, *terms, settings.steps)
        while settings.limits and plan.bases[1:] and lacking_seconds(plan) > 0:
            plan = first_plan(workloads[: len(plan.bases) - 1], *terms, settings.steps)
        _check_fits(plan)
    else:
        bases = [
            replace(base, workload=workloads[settings.place_of(base.start)])
            for base in earlier.plan.bases
        ]
        plan = replace(earlier.plan, bases=tuple(bases))
        if not earlier.has_ended:  # The driver extends it, once the paused trials have ended.
            return replace(plan, budget=budget) if plan.steps or settings.training else plan
        best = best_trial(earlier.trials, earlier.checkpoints)
        plan = extended_plan(plan, best, len(earlier.trials), *terms)
    with about("budget"):
        check_affordable(plan, budget.seconds - (earlier.spent_seconds if earlier else 0))
    observer.planned(PlanView.of(plan))
    return plan


def _workloads(
    settings: Settings,
    inputs: Sequence[JobInputs],
    executor: Executor,
    observer: Observer,
    earlier: Earlier | None,
) -> list[Workload]:
    """In the order of `inputs`. A resumed study is timed again only on other hardware."""
    observer.doing("Starting the workers")
    now = settings.hardware, executor.pool.gpus
    if earlier and now == (earlier.hardware, earlier.plan.bases[0].workload.gpu):
        in_order = sorted(earlier.plan.bases, key=lambda base: settings.place_of(base.start))
        return [base.workload for base in in_order]
    observer.doing("Measuring throughput")
    alone = (measured(each, settings, executor) for each in inputs)
    return [replace(each, training_speed=executor.group * each.training_speed) for each in alone]


def ask_machine(executor: Executor, device: str) -> Machine:
    machine = answer(executor, Job(device=device)).machine
    assert machine
    return machine


def measured(inputs: JobInputs, settings: Settings, executor: Executor) -> Workload:
    """Also the first check that the base's weights fit its configuration."""
    job = MeasureJob(
        inputs=inputs,
        device=settings.hardware.device,
        sharing=executor.pool.sharing(executor.group),
        blend=settings.blend,
    )
    workload = answer(executor, job).workload
    assert workload
    return workload


def answer(executor: Executor, job: Job) -> Report:
    """Of a job that the plan cannot do without."""
    if (report := executor.run(job)).state == "complete":
        return report
    cause = report.error or f"The worker that was to try the base {report.lost}."
    raise (InputError if report.bad_input else CasError)(cause)


def _check_fits(plan: Plan) -> None:
    view, memory = (
        PlanView.of(plan),
        min(base.workload.device_memory_bytes for base in plan.bases),
    )
    needs = (
        f"Training needs about {view.memory_bytes / 1e9:.0f} GB of memory, "
        f"and the device has {memory / 1e9:.0f} GB."
    )
    if view.memory_bytes > 3 * memory:
        raise InputError(f"{needs} Choose a smaller base or RNN, freeze more, or use an adapter.")
    if view.memory_bytes > 1.25 * memory:
        _log.warning("%s Expect trials to fail; a smaller base would fit.", needs)
    if view.disk_bytes > (free := shutil.disk_usage(home()).free):
        raise InputError(
            f"Checkpoints need about {view.disk_bytes / 1e9:.1f} GB, and {home()} has "
            f"{free / 1e9:.1f} GB free. Make room, or set CAS_HOME to a larger disk."
        )
