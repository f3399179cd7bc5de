"""The job in which a fine-tuned teacher writes text."""

import json
import threading
from collections.abc import Callable
from itertools import compress, groupby
from random import Random

import numpy as np
import torch

from cas import clock
from cas.data.lexicon import UNKNOWN_WORD, Lexicon
from cas.data.overlap import Matcher, Rule
from cas.data.shingles import hash_rows
from cas.data.text import clean_row
from cas.data.tokens import Tokens, open_tokens
from cas.files import atomic_file
from cas.model.cursor import Reader
from cas.model.devices import autocast, training_precision
from cas.model.matrix import int8_instructions
from cas.model.model import Loaded, Tensors
from cas.model.precision import set_precision
from cas.model.sampling import Draft, sample
from cas_workers.jobs import WriteJob
from cas_workers.training.winner import finished_network

_LONGEST_LINE_TOKENS = 2048


def write_shards(
    job: WriteJob, base: Tensors, beat: Callable[[], None], stop: threading.Event
) -> None:
    """At least one, and then for as long as another would end in time."""
    deadline, loaded = job.deadline(), finished_network(job, base)
    model, train = loaded.model, open_tokens(job.inputs.tokens_folder, "train")
    model.is_invariant = False  # A shard always has the same batch.
    if model.device.type == "cpu" and int8_instructions() and not model.spec.architecture.adapter:
        set_precision(model, "int8")
    precision = training_precision(model.device) if model.precision != "int8" else torch.float32
    held_out = Matcher(job.held_out, Rule.NEAR, train.layout == "stream")
    for seed, shard in job.shards:
        if shard.exists():  # Its worker was lost, and this one goes on.
            continue
        began = clock.now()
        with autocast(model.device, precision):
            lines = _sampled_lines(loaded, train, job, Random(seed), beat)
        is_copy = job.private.overlaps(lines) if job.private else np.zeros(len(lines), bool)
        is_copy[held_out.pairs(hash_rows(lines))[0]] = True
        shard.parent.mkdir(exist_ok=True)
        with atomic_file(shard) as scratch, scratch.open("w") as file:
            file.writelines(json.dumps({"text": line}) + "\n" for line in compress(lines, ~is_copy))
        if stop.is_set() or 2 * clock.now() - began > deadline:
            return


def _sampled_lines(
    loaded: Loaded, train: Tokens, job: WriteJob, seeds: Random, beat: Callable[[], None]
) -> list[str]:
    """At temperature 1, since the student is to learn the whole distribution."""
    lexicon, size = loaded.lexicon, loaded.model.spec.vocabulary_size
    end, unknown = lexicon.conventions.end_id, lexicon.conventions.unknown_id
    allowed = torch.arange(size) < lexicon.size
    allowed[list(lexicon.reserved_ids)] = False
    allowed[unknown] = bool((train.ids == unknown).any())
    longest = int(np.diff(train.marks).max())
    most = job.passage_tokens + min(longest, _LONGEST_LINE_TOKENS)
    drafts = [Draft(max_tokens=most, random=Random(seeds.random())) for _ in range(job.texts)]
    for draft, _ in sample(Reader(loaded.model), drafts, allowed):
        draft.is_done &= len(draft.ids) >= job.passage_tokens  # In a stream, lines follow on.
        beat()
    lines: list[str] = []
    for ids in (np.array(draft.ids) for draft in drafts):
        *whole, rest = np.split(ids, np.flatnonzero(ids == end) + 1)
        # A line that is cut off would teach a false end, unless the real ones are longer still.
        spelled = [line[:-1] for line in whole] + [rest] * (longest > _LONGEST_LINE_TOKENS)
        lines += (_text(lexicon, line.tolist(), job.in_capitals) for line in spelled)
    return [line for line in lines if line or job.passage_tokens]


def _text(lexicon: Lexicon, ids: list[int], in_capitals: bool) -> str:
    parts = []
    for is_unknown, run in groupby(ids, lambda token: token == lexicon.conventions.unknown_id):
        text = lexicon.tokenizer.decode(own := [*run])
        text = text.upper() if in_capitals else text
        parts += [UNKNOWN_WORD] * len(own) if is_unknown else [text]
    if lexicon.conventions.verbatim:
        return clean_row("".join(parts), indented=True)
    return clean_row(" ".join(" ".join(parts).split()))
