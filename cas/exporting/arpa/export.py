"""Counting a model's training text and what was written in its style, tuning, and the card."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from cas.data.lexicon import NATS_PER_BYTE
from cas.data.sources import DataSpec, open_as_trained
from cas.data.text import SPLITS, Corpus, Segment
from cas.data.tokens import Ids, open_tokens, tokenise
from cas.errors import InputError
from cas.exporting.arpa.file import LINE_BYTES, fitted, write_arpa
from cas.exporting.arpa.text import Symbols, sampled_lines
from cas.exporting.card import CARD_FILE, arpa_card
from cas.exporting.converting import Source
from cas.model.blend.counting import count_ngrams
from cas.model.blend.merging import merge_ngrams
from cas.model.blend.ngrams import Ngrams
from cas.model.blend.parts import Text
from cas.model.blend.privacy import Sharing
from cas.model.model import Loaded
from cas.pretrained.hub import SCRATCH
from cas.records.metrics import perplexity
from cas.schemas.models import ArpaExport, ArpaMetrics
from cas.schemas.requests import ExportRequest
from cas.store.folder import folder_of

_WEIGHTS, _BACKOFF_SCALES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95), (0.25, 0.35, 0.5, 0.7, 1, 1.4)
"""Those that are tried, for the training text and for `Ngrams.rescaled`."""
_TUNING_SYMBOLS, _MOST_SYMBOLS, _CARD_BYTES = 100_000, 500_000, 4000


def save_arpa(folder: Path, source: Source, request: ExportRequest) -> ArpaExport:
    loaded, study, symbols = source.loaded, source.study, Symbols(request.tokenizer)
    corpus, lexicon = _training_text(source, request.data), loaded.lexicon
    tokens = {split: open_tokens(tokenise(corpus, lexicon), split) for split in SPLITS}
    train, blend, seen = tokens["train"], loaded.model.blend, loaded.seen
    # A blend from before the record of the text holds every phrase, though nobody asked for that.
    is_public = study.settings.public_text if study else bool(seen and blend and not blend.private)
    lines = folder_of(study).teacher_lines() if study else iter(())
    # What the network learnt from any other text cannot be checked against the training split.
    is_known = seen and seen.is_complete and not seen.has_learnt_valid(corpus)
    if seen and is_known and not seen.ancestors.generations:
        lines = chain(lines, sampled_lines(loaded, train, corpus.splits["train"]()))
    ids = {split: symbols.encode(corpus.splits[split]()) for split in SPLITS}
    real, written = ids["train"], symbols.encode(map(Segment, lines))

    # Copies and distances are told by the model's own tokens, as they are for its blend.
    sharing = Sharing(train.ids, lexicon.size, lexicon.conventions.end_id, train.layout)
    marks = [*np.flatnonzero(real == 0), len(real)], [*train.marks, len(train.ids)]
    places = np.interp(np.arange(len(real)), *marks).astype(np.int64)
    room = ((study and study.settings.limits.size_bytes) or np.inf) - _CARD_BYTES
    unshared = None if is_public else sharing.unshared(real, places)
    names, numbers = _vocabulary(loaded, symbols, real, written, unshared, room)

    def allowed(ngrams: Ngrams) -> Ngrams:
        return ngrams if is_public else sharing.private_part(ngrams, numbers[real], places)

    tuning = numbers[ids["valid"][:_TUNING_SYMBOLS]]
    weight, ngrams = min(
        _mixtures(numbers[real], numbers[written], len(names), allowed),
        key=lambda each: _nats(each[1], tuning)[tuning[1:] != 1].sum(),
    )
    ngrams = fitted(ngrams, names, room)

    spelt = np.array([NATS_PER_BYTE * (len(name.encode()) + 1) for name in symbols.numbers])
    spelt *= (numbers == 1) & (np.arange(len(numbers)) != 1)
    valid, test = (
        _metrics(ngrams, numbers[ids[split]], spelt[ids[split]].sum(), tokens[split].words)
        for split in SPLITS[1:]
    )
    result = ArpaExport(
        out=request.out, unit=corpus.unit, tokenizer=request.tokenizer, private=not is_public,
        ngrams=write_arpa(folder, ngrams, names), written=int((written > 0).sum()),
        text_weight=weight, valid=valid, test=test, size_bytes=0,
    )  # fmt: skip
    (folder / CARD_FILE).write_text(arpa_card(result, source.history, study), "utf-8")
    result.size_bytes = sum(file.stat().st_size for file in folder.iterdir())
    return result


def _training_text(source: Source, paths: tuple[str, ...]) -> Corpus:
    """No other will do: only this one says which of the network's phrases are private."""
    study, seen, cause = source.study, source.loaded.seen, ""
    spec = folder_of(study).located(study.settings.data) if study else DataSpec()
    try:
        if study or paths:
            corpus = open_as_trained(replace(spec, paths=paths or spec.paths), seen)
            fits = study and corpus.fingerprint == study.settings.fingerprint
            if fits or not (study or (seen and not seen.has_held_out(corpus))):
                return corpus
            cause = f" {corpus.name} is another text, or has changed."
    except InputError as error:
        cause = f" {error}"
    raise InputError(
        "An ARPA model is counted from the text that the model was trained on: say where that is "
        f"with --data.{cause}"
    )


def _vocabulary(
    loaded: Loaded,
    symbols: Symbols,
    real: Ids,
    written: Ids,
    unshared: NDArray[np.int32] | None,
    room_bytes: float,
) -> tuple[list[str], Ids]:
    """The names that are listed, and each symbol's number among them, or that of `<unk>`.

    A word of several tokens is a phrase to the privacy rule. Of one that only a model wrote, a
    private model cannot tell that it is no secret with another mark or case.
    """
    names, lexicon = [*symbols.numbers], loaded.lexicon
    own, added = (np.bincount(each, minlength=len(names)) for each in (real, written))
    listed = (own > 0) | ((added > 1) & (unshared is None))
    listed[[] if unshared is None else unshared], listed[symbols.pieces] = False, True
    if loaded.model.spec.architecture.base not in SCRATCH:  # Its tokens come from the text.
        for number in np.flatnonzero(~listed & (own + added > 0)):
            word = names[number]
            forms = lexicon.spell([word, word.lower(), word.title()], False).spellings
            is_token = any(len(each.ids) == 1 and not each.unspelled_bytes for each in forms)
            listed[number] = is_token and word.isalpha()
    if not symbols.pieces:  # A decoder cannot spell what the text's own alphabet does not.
        alphabet = {letter for number in np.flatnonzero(own)[1:] for letter in names[number]}
        listed &= [alphabet.issuperset(name) for name in names]
    kept = [each for each in np.lexsort((-added, -own)).tolist() if each > 1 and listed[each]]
    sizes = np.cumsum([2 * len(names[each].encode()) + 2 + LINE_BYTES for each in kept])
    kept = kept[: min(_MOST_SYMBOLS, int((sizes <= room_bytes / 2).sum()))]
    kept = [0, 1, *sorted(kept, key=names.__getitem__)]  # The text's order would show phrases.
    numbers = np.ones(len(names), np.int32)
    numbers[kept] = np.arange(len(kept))
    return [names[each] for each in kept], numbers


def _mixtures(
    real: Ids, written: Ids, size: int, allowed: Callable[[Ngrams], Ngrams]
) -> Iterator[tuple[float, Ngrams]]:
    """The models to choose from, each with the weight of the `real` text."""
    own, added = (count_ngrams(each, size, 0, public_text=True) for each in (real, written))
    for weight in _WEIGHTS if len(written) > 1 else (1,):
        ngrams = allowed(merge_ngrams(added, own, weight=weight) if weight < 1 else own)
        yield from ((weight, ngrams.rescaled(scale)) for scale in _BACKOFF_SCALES)


def _nats(ngrams: Ngrams, ids: Ids) -> NDArray[np.float64]:
    """Of each symbol after the first. No context reaches past an end mark, so lines stand alone."""
    every = torch.from_numpy(ids).long()
    text = Text(every[None, :-1], torch.arange(len(ids) - 1), every[None, :-1])
    probs = ngrams.evidence(ngrams.contexts(text, len(ids) - 1), every[1:]).probs
    return -probs[:, -1].double().log().numpy()


def _metrics(ngrams: Ngrams, ids: Ids, spelling_nats: float, words: int) -> ArpaMetrics:
    nats, is_known = _nats(ngrams, ids), ids[1:] != 1
    return ArpaMetrics(
        words=words,
        unknown=int((~is_known).sum()),
        word_perplexity=perplexity((nats.sum() + spelling_nats) / words),
        including_unknown=perplexity(nats.mean()),
        excluding_unknown=perplexity(nats[is_known].mean()),
    )
