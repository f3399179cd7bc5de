"""Whether a teacher is worth its time, which one, and how much it writes."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cas.controller.budget import TimeLeft
from cas.controller.costs import cost
from cas.controller.planning.bases import CANDIDATES, Candidate, on_machine
from cas.controller.planning.plan import final_evaluation, first_plan
from cas.controller.planning.recipe import make_recipe
from cas.controller.policy import POLICY
from cas.controller.search.strategies import StartOnly
from cas.controller.search.verdicts import can_judge
from cas.errors import InputError
from cas.records.plans import BasePlan, Machine, Plan, Teaching
from cas.records.trials import Schedule
from cas_spaces.architecture import Traits
from cas_spaces.space import Space


def suited_teachers(plan: Plan, left: TimeLeft) -> list[Candidate]:
    """For `--teacher auto`, from the smallest. None where more runs are likely to gain more."""
    student = _student(plan)
    size = student.traits.parameters
    if plan.steps or not can_judge(student) or size < POLICY.least_student_parameters:
        return []
    least = max(POLICY.least_teacher_parameters, POLICY.least_teacher_ratio * size)
    has_time = _spare_seconds(plan, left) > POLICY.least_teaching_seconds
    return [each for each in CANDIDATES if has_time and each.decoder and each.parameters > least]


def with_best_teacher(
    plan: Plan, offered: Sequence[Candidate], machine: Machine, left: TimeLeft
) -> Plan:
    """The largest that writes ample text, or else the smallest, if that writes enough."""
    taken, corpus = None, _student(plan).workload.train_tokens
    for candidate in offered:
        teaching = _teaching(plan, candidate.traits, machine, left)
        least = POLICY.ample_written_ratio if taken else POLICY.least_written_ratio
        # To write, it merges any adapter, and so holds every weight in float32.
        fits = cost(teaching.teacher).fits and 8 * candidate.parameters < machine.memory_bytes
        if fits and teaching.tokens >= least * corpus:
            taken = replace(teaching, megabytes=candidate.megabytes)
    return replace(plan, teaching=taken)


def with_teacher(plan: Plan, teacher: Traits, machine: Machine, left: TimeLeft) -> Plan:
    """One that the user has named. If need be, the control is shortened to make room for it."""

    def shortened(base: BasePlan) -> BasePlan:
        steps = POLICY.control_share * left.alone_seconds / cost(base).step_seconds
        if plan.steps or steps >= base.schedule.steps:
            return base
        schedule = replace(base.schedule, steps=max(POLICY.least_steps, int(steps)))
        tokens = schedule.steps * base.recipe.batch_tokens
        return replace(base, schedule=schedule, tokens=tokens, short_runs=0)

    plan = replace(plan, bases=tuple(map(shortened, plan.bases)))
    teaching = _teaching(plan, teacher, machine, left)
    least = POLICY.least_steps * _student(plan).recipe.batch_tokens
    if teaching.tokens < least and not plan.steps:
        raise InputError(
            f"The budget is too small for {teacher.name} to learn and write. Raise it, or give "
            "--teacher a smaller model, or auto."
        )
    return replace(plan, teaching=teaching)


def _student(plan: Plan) -> BasePlan:
    return max(plan.in_play, key=lambda base: cost(base).training_work)


def _run_seconds(plan: Plan, base: BasePlan) -> float:
    return cost(base).run_seconds(base.schedule.steps, base.schedule.checks, plan.sample_words)


def _spare_seconds(plan: Plan, left: TimeLeft) -> float:
    """After the runs without a teacher, a share for races and moves, and the final evaluation."""
    runs = () if plan.is_exhausted else (_student(plan), *plan.smaller)
    evaluating = final_evaluation(_student(plan), plan.seconds, plan.sample_words).seconds
    share = POLICY.short_run_share * plan.searches + POLICY.race_share * bool(plan.in_play[1:])
    training = sum(_run_seconds(plan, base) for base in runs) + share * left.alone_seconds
    return left.less(training + evaluating).alone_seconds


def _teaching(plan: Plan, traits: Traits, machine: Machine, left: TimeLeft) -> Teaching:
    """Speeds are estimated from the teacher's size, so that the plan needs no download."""
    student, spare = _student(plan), math.inf if plan.steps else _spare_seconds(plan, left)
    workload = on_machine(replace(student.workload, traits=traits, blend=None), machine)
    corpus, speed = workload.train_tokens, workload.training_speed
    affordable = POLICY.tuning_share * spare * speed / (3 * traits.parameters)
    tuned = min(POLICY.teacher_epochs * corpus, student.tokens if plan.steps else affordable)
    steps = math.ceil(tuned / make_recipe(traits, corpus, corpus, machine.gpu).batch_tokens)
    quarter = math.ceil(steps / POLICY.final_multiple)
    (teacher,) = first_plan([workload], StartOnly(), Space(), plan.budget, left, quarter).bases
    teacher = replace(teacher, schedule=Schedule(steps=steps))
    tuning = steps * cost(teacher).step_seconds
    # More GPUs write more in the same wall time, and the same for the same device time.
    devices = left.workers * left.together_seconds / left.alone_seconds if machine.gpu else 1
    writing = cost(teacher).sampling_seconds(1) / devices
    if plan.steps or not student.is_text_limited:  # Its run is as long as the control's.
        learning = _run_seconds(plan, student)
        tokens = min(student.tokens, (spare - tuning - learning) / writing)
    else:
        each = cost(student).training_seconds(POLICY.least_taught_epochs)
        tokens = (spare - tuning) / (writing + each)
        learning = each * min(tokens, POLICY.most_written_ratio * corpus)
    tokens = max(1, round(min(tokens, POLICY.most_written_ratio * corpus)))
    return Teaching(
        teacher=teacher,
        tokens=tokens,
        tuning_seconds=tuning,
        writing_seconds=tokens * writing,
        learning_seconds=learning,
    )
