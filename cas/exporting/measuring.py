"""Text on which to fold a model's head, and to measure what an export has changed."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from cas.data.sources import DataSpec, open_as_trained, open_corpus
from cas.data.text import Corpus, Segment, Split
from cas.data.tokens import Tokens, open_tokens, tokenise
from cas.errors import CasError
from cas.files import short_hash
from cas.model.cursor import Cursor
from cas.model.evaluation import evaluate
from cas.model.model import LanguageModel, Loaded
from cas.records.metrics import Metrics
from cas.records.studies import Study

_WORK = 1e12
"""Multiply-adds to spend on one measurement."""
_WORDS = 2000, 100_000
_SAMPLED_TEXTS, _SAMPLED_TOKENS = 64, 64


@dataclass(frozen=True, slots=True)
class Texts:
    name: str
    train: Tokens
    valid: Tokens
    is_own: bool = False
    """Whether these are the study's own splits."""
    is_held_out: bool = True
    """Not so if the model wrote them: its perplexity on those says little about real text."""

    def metrics(self, model: LanguageModel) -> Metrics:
        """For the same sample at any precision."""
        work = model.spec.architecture.depth * 12 * model.backbone.width**2
        return evaluate(
            model, self.valid, int(min(max(_WORK / work / 2, _WORDS[0]), _WORDS[1]))
        ).metrics


def texts_for(loaded: Loaded, study: Study | None, paths: tuple[str, ...]) -> Texts:
    """From `paths`; else the study's own, if that is still there; else the model's own writing."""
    conventions = loaded.lexicon.conventions
    if paths:
        keeps = conventions.verbatim and conventions.unit != "byte"
        corpus = open_as_trained(DataSpec(paths=paths, keep_whitespace=keeps), loaded.seen)
        return _texts("the validation part of --data", corpus, loaded)
    try:
        if study:
            corpus = open_corpus(study.settings.data, seen=loaded.seen and loaded.seen.ancestors)
            if corpus.fingerprint == study.settings.fingerprint:
                return replace(_texts("the validation text", corpus, loaded), is_own=True)
    except (CasError, OSError) as error:
        logging.getLogger("cas").debug("Cannot read the study's text: %s", error)
    sampled = _texts("text sampled from the model, for want of --data", _sampled(loaded), loaded)
    return replace(sampled, is_held_out=False)


def _texts(name: str, corpus: Corpus, loaded: Loaded) -> Texts:
    folder = tokenise(corpus, loaded.lexicon)
    return Texts(name, open_tokens(folder, "train"), open_tokens(folder, "valid"))


def _sampled(loaded: Loaded) -> Corpus:
    model, conventions = loaded.model, loaded.lexicon.conventions
    generator, cursor = torch.Generator().manual_seed(0), Cursor.fresh(model, _SAMPLED_TEXTS)
    columns = [torch.full((_SAMPLED_TEXTS, 1), conventions.end_id)]
    for _ in range(_SAMPLED_TOKENS):
        log_probs, cursor = cursor.predict(columns[-1])
        columns.append(torch.multinomial(log_probs.exp(), 1, generator=generator))
    ids = torch.cat(columns, 1).flatten()
    runs = ids.tensor_split((ids == conventions.end_id).nonzero()[:, 0])
    lines = [Segment(loaded.lexicon.tokenizer.decode(run[1:].tolist()).strip()) for run in runs[1:]]
    halves: dict[Split, list[Segment]] = {"train": lines[::2], "valid": lines[1::2]}
    return Corpus(
        name="sampled",
        layout="documents",
        unit=conventions.unit,
        fingerprint=short_hash(lines),
        splits={split: partial(iter, own) for split, own in halves.items()},
    )
