"""Carrying out `--teacher`: choosing one for the plan, fine-tuning it, and having it write."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cas.controller.budget import Meter
from cas.controller.costs import check_room, cost
from cas.controller.planning.bases import AUTO
from cas.controller.planning.teaching import suited_teachers, with_best_teacher, with_teacher
from cas.controller.policy import POLICY
from cas.data.lexicon import Lexicon
from cas.data.seen import read_seen
from cas.data.shingles import Rows, hash_rows, in_batches
from cas.data.summary import in_capitals
from cas.data.text import SPLITS, Corpus
from cas.data.tokens import open_tokens, tokenise
from cas.errors import CasError, InputError, about
from cas.pretrained.base import Base
from cas.pretrained.hub import is_at_hand, is_export, locate
from cas.pretrained.pinning import pin_published
from cas.pretrained.weights import base_traits
from cas.records.plans import Plan, Teaching
from cas.run.choosing import describe
from cas.run.jobs import JobMaker
from cas.run.preparation import shared_conventions
from cas_spaces.architecture import Architecture
from cas_workers.executors.interface import Executor
from cas_workers.jobs import Job, JobInputs, TrainJob, WriteJob

_log = logging.getLogger("cas")
_SHARD_TEXTS, _SHARD_TOKENS, _LEAST_SHARDS = 256, 32_768, 4
"""A shard is one batch of the sampler, or less if that would be long: a stop loses it."""
_LEAST_SHARE = 0.25
"""Of its planned time. With less, loading it could take the study over its budget."""


@about("teacher")
def plan_teacher(name: str, plan: Plan, corpus: Corpus, executor: Executor, meter: Meter) -> Plan:
    """Only a teacher that the user has named is downloaded now, so that a mistake shows at once."""
    if name == "none" or plan.teaching:
        return plan
    left = executor.groups.time_left(meter)
    if name != AUTO:
        traits, machine = base_traits(_pinned(name, meter)), executor.machine()
        check_room(traits, machine.memory_bytes)
        return with_teacher(plan, traits, machine, left)
    offered = [
        replace(each, megabytes=0) if is_at_hand(each.name) else each
        for each in suited_teachers(plan, left)
        if (each.english if describe(corpus).english else each.other_languages)
    ]
    return with_best_teacher(plan, offered, executor.machine(), left) if offered else plan


def _pinned(name: str, meter: Meter) -> Base:
    """A model of CAS's own could have been trained on the text that is held out now."""
    with meter.paused():
        source = locate(name)
    if is_export(source.folder) or not base_traits(base := pin_published(name, source)).is_decoder:
        raise InputError(
            f"{name} cannot be a teacher. Give --teacher a pretrained decoder in transformers' "
            "format, such as HuggingFaceTB/SmolLM2-135M, or auto."
        )
    return base


@dataclass(frozen=True, slots=True)
class Teacher:
    """Its files say how far it has got, so a resumed study goes on from there."""

    teaching: Teaching
    student: Architecture
    jobs: JobMaker
    executor: Executor
    while_waiting: Callable[[], None]

    def teach(self) -> Teaching:
        """With the tokens written, or with why there are none."""
        jobs, teaching = self.jobs, self.teaching
        left, cause = jobs.time_left(self.student), "It wrote nothing new in the time that it had."
        try:
            if jobs.plan.steps or left.alone_seconds > _LEAST_SHARE * teaching.seconds:
                base, corpus = _pinned(teaching.name, jobs.meter), jobs.corpus
                (own,) = shared_conventions([base], corpus, jobs.settings.data.keep_whitespace)
                tokens = tokenise(corpus, Lexicon(base.tokenizer_file, own))
                self._tune(inputs := JobInputs(base=base, tokens_folder=tokens, conventions=own))
                self._write(inputs)
        except InputError as error:
            cause = str(error)
        if not any(jobs.folder.teacher_lines()):
            return replace(teaching, written_tokens=0, error=cause)
        written = jobs.inputs_of(self.student, taught=True).written_tokens()
        return replace(teaching, written_tokens=len(written or ()))

    def _hold(self, workers: int, share: float) -> float:
        """Charge for so many from now on. Returns the wall time of a `share` of what is left."""
        jobs, pool = self.jobs, self.executor.pool
        jobs.meter.hold(devices := pool.devices(workers), group=pool.devices(self.executor.group))
        seconds = math.inf if jobs.plan.steps else jobs.time_left(self.student).alone_seconds
        return share * seconds / (devices if jobs.meter.budget.kind == "device" else 1)

    def _tune(self, inputs: JobInputs) -> None:
        teaching, jobs, teacher = self.teaching, self.jobs, self.teaching.teacher
        _log.warning("Fine-tuning the teacher, %s.", teaching.name)
        checkpoint, snapshot = jobs.folder.teacher_weights
        job = TrainJob(
            **jobs.placed(inputs, cost(teacher), self.executor.group),
            checkpoint=checkpoint,
            snapshot=snapshot,
            architecture=teacher.start,
            recipe=teacher.recipe,
            schedule=teacher.schedule,
            seed=jobs.settings.seed,
            sample_words=POLICY.least_valid_words,
            check_seconds=cost(teacher).check_seconds(POLICY.least_valid_words),
            seconds=self._hold(1, POLICY.tuning_share),
            exact=jobs.plan.steps is not None,
        )
        self._run([job])

    def _write(self, inputs: JobInputs) -> None:
        teaching, jobs, executor = self.teaching, self.jobs, self.executor
        _log.warning("The teacher is writing up to %s tokens.", f"{teaching.tokens:,}")
        if executor.kind == "train":  # A data-parallel group would write on its first worker alone.
            executor.become("tune")
        train = open_tokens(inputs.tokens_folder, "train")
        passage = jobs.plan.of(self.student).recipe.window * (train.layout == "stream")
        usual = passage + len(train) / max(1, len(train.marks) - 1)
        most = min(_SHARD_TOKENS, teaching.tokens / _LEAST_SHARDS)
        texts = min(_SHARD_TEXTS, math.ceil(most / usual))
        count = math.ceil(teaching.tokens / texts / usual)
        shards = enumerate(map(jobs.folder.teacher_shard, range(count)), jobs.settings.seed << 32)
        wanted = [(seed, file) for seed, file in shards if not file.exists()]
        workers = max(1, min(executor.pool.workers, len(wanted)))
        share = teaching.writing_seconds / (teaching.writing_seconds + teaching.learning_seconds)
        held = (each.text for split in SPLITS[1:] for each in jobs.corpus.splits[split]())
        job = WriteJob(
            **jobs.placed(inputs, cost(teaching.teacher), workers),
            checkpoint=jobs.folder.teacher_weights[0],
            shards=(),
            texts=texts,
            passage_tokens=passage,
            in_capitals=in_capitals(jobs.corpus),
            held_out=Rows.joined(map(hash_rows, in_batches(held))),
            private=None if jobs.settings.public_text else read_seen(jobs.folder.path),
            seconds=self._hold(workers, share),
        )
        self._run([replace(job, shards=tuple(wanted[n::workers])) for n in range(workers)])

    def _run(self, jobs: Sequence[Job]) -> None:
        """A file at fault stops the study, as it would in a trial. Other errors end the teacher."""
        for report in self.executor.run_together(jobs, self.while_waiting):
            if report.state == "waiting" and report.error:
                raise CasError(f"{report.error.rstrip('.')}. `cas resume` goes on from here.")
            if report.state != "complete":
                raise InputError(report.error or f"Its worker {report.lost or 'was lost'}.")
