"""Measuring the workers, and making a plan that fits the budget and the machine."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cas import schemas
from cas.controller.budget import Meter
from cas.controller.plan import check_affordable, first_plan, lacking_seconds, next_leg
from cas.controller.strategies import strategy_of
from cas.controller.strategies.interface import best_trial
from cas.errors import CasError, InputError, about
from cas.files import home
from cas.progress import Observer
from cas.records import Allowance, Hardware, Machine, Plan, Settings, Trial, Workload
from cas_workers.executors.interface import Executor
from cas_workers.executors.link import Pool
from cas_workers.jobs import Job, JobInputs, MeasureJob, ModelJob, Report

_log = logging.getLogger("cas")
_EXPORT_BYTES_PER_SECOND = 2e8
_ATTEMPTS = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Earlier:
    """What a study that is resumed has done so far."""

    plan: Plan
    trials: Sequence[Trial]
    checkpoints: frozenset[int]
    hardware: Hardware
    has_ended: bool
    """Whether that plan is used up, so that another leg begins."""
    spent_seconds: float


def make_plan(
    settings: Settings,
    inputs: Sequence[JobInputs],
    executor: Executor,
    meter: Meter,
    observer: Observer,
    earlier: Earlier | None = None,
) -> Plan:
    pool = started(executor, observer)
    if meter.budget.kind == "device" and not pool.gpus:
        _log.warning(
            "No GPU is in use, so this machine counts as one device: the budget is %.3g hours of "
            "wall time, and buys far less training than it would on a GPU.",
            meter.budget.seconds / 3600,
        )
    if earlier and (settings.hardware, pool.gpus) == (
        earlier.hardware,
        earlier.plan.bases[0].workload.gpu,
    ):
        in_order = sorted(earlier.plan.bases, key=lambda base: settings.place_of(base.start))
        workloads = [base.workload for base in in_order]
    else:
        observer.doing("Measuring throughput")
        workloads = [measured(each, settings, executor, pool) for each in inputs]
        workloads = [each.slowed(1, 1 / executor.group) for each in workloads]
    if executor.group > 1:
        meter.hold(1, group=pool.devices(executor.group))
        pool = replace(pool, workers=1)
    if settings.training:
        meter.reserved_seconds = 1 + 4 * workloads[0].traits.parameters / _EXPORT_BYTES_PER_SECOND
    strategy, left = strategy_of(settings), allowance(meter, pool, settings.steps)
    if earlier is None:
        plan = first_plan(workloads, strategy, settings.space, left)
        while (
            settings.limits and plan.bases[1:] and lacking_seconds(plan, meter.budget.seconds) > 0
        ):
            plan = first_plan(workloads[: len(plan.bases) - 1], strategy, settings.space, left)
        _check_fits(plan)
    else:
        bases = (
            replace(base, workload=workloads[settings.place_of(base.start)])
            for base in earlier.plan.bases
        )
        plan, count = replace(earlier.plan, bases=tuple(bases)), len(earlier.trials)
        if not earlier.has_ended:
            return plan
        best = best_trial(earlier.trials, earlier.checkpoints)
        plan = next_leg(plan, best, count, strategy, settings.space, left)
    with about("budget"):
        check_affordable(plan, meter.budget.seconds - (earlier.spent_seconds if earlier else 0))
    observer.planned(schemas.Plan.of(plan))
    return plan


def allowance(meter: Meter, pool: Pool, steps: int | None, aside_seconds: float = 0) -> Allowance:
    """What is left, less `aside_seconds`."""
    return Allowance(
        alone_seconds=meter.wall_seconds_left(1, aside_seconds),
        together_seconds=meter.wall_seconds_left(pool.devices(pool.workers), aside_seconds),
        workers=pool.workers,
        steps=steps,
    )


def started(executor: Executor, observer: Observer) -> Pool:
    observer.doing("Starting the workers")
    while not (executor.pool and executor.free):
        executor.poll()
    return executor.pool


def ask_machine(executor: Executor, device: str, observer: Observer) -> Machine:
    started(executor, observer)
    if not (machine := (report := executor.run(Job(device=device))).machine):
        raise (InputError if report.bad_input else CasError)(report.error or "A worker died.")
    return machine


def measured(inputs: JobInputs, settings: Settings, executor: Executor, pool: Pool) -> Workload:
    """Also the first check that the base's weights fit its configuration."""
    job = MeasureJob(
        inputs=inputs,
        device=settings.hardware.device,
        sharing=pool.sharing(pool.workers),
        blend=settings.blend,
    )
    workload = answer(executor, job).workload
    assert workload
    return workload


def answer(executor: Executor, job: ModelJob) -> Report:
    """Of a job that the plan cannot do without."""
    for _ in range(_ATTEMPTS):
        if not (report := executor.run(job)).lost:
            break
    if report.state == "complete":
        return report
    cause = report.error or f"The worker that timed {job.inputs.base.name} {report.lost}."
    raise (InputError if report.bad_input else CasError)(cause)


def _check_fits(plan: Plan) -> None:
    view, memory = (
        schemas.Plan.of(plan),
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
