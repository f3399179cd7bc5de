"""What the models that a study goes on from were trained on."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cas.data.seen import SeenText, read_seen
from cas.data.sources import DataSpec, open_corpus
from cas.data.text import Corpus
from cas.errors import CasError, InputError
from cas.exporting.as_base import Database, find_model
from cas.exporting.folder import export_seen
from cas.records.studies import Study
from cas.store.folder import folder_of, is_exported

_MOST_REPEATED = 0.1
"""Of the words of a published split. A few short lines recur in any corpus."""


def seen_by(
    name: str, old_data: DataSpec | None, database: Database, before: float = math.inf
) -> SeenText:
    """The record of an export or a study that began `before` then.

    Models of export formats 1 to 3 have none. Theirs is made from their study's text, if that is
    still there, or else from `old_data`.
    """
    model = find_model(name, database)
    if isinstance(model, Path) and (seen := export_seen(model)):
        return seen
    study = model
    if isinstance(study, Path):  # Look for the `cas train` that wrote it.
        with database() as studies:
            export = study.resolve()
            study = next((each for each in studies.all() if _model_folder(each) == export), None)
    if study and study.created_at >= before:  # The name has since been given to another model.
        study = None
    if study and (seen := read_seen(_model_folder(study))):
        return seen
    earlier = SeenText()
    if study and study.plan and study.plan.bases[0].workload.traits.earlier:
        settings = study.settings
        earlier = seen_by(settings.bases[0], settings.old_data, database, study.created_at)
    if study and (corpus := _text_of(study)):
        return earlier.adding(corpus, study.settings.train_on_valid)
    if old_data:
        return earlier.adding(open_corpus(replace(old_data, edition=1)))
    return replace(earlier, is_complete=False)


def check_held_out(corpus: Corpus, seen: SeenText) -> None:
    """Published splits are never changed, so one that an ancestor was trained on is refused."""
    for split in ("valid", "test") if seen.generations else ():
        if (share := seen.trained_share(corpus, split)) > _MOST_REPEATED:
            raise InputError(
                f"The base was trained on {share:.0%} of the {split} split of "
                f"{corpus.name}, so its perplexity would be far too good. Give another base."
            )


def _model_folder(study: Study) -> Path:
    """A finished `cas train` keeps nothing but its export."""
    training, own = study.settings.training, folder_of(study).path
    return (
        training.out if training and not (own / "base-0").exists() and is_exported(study) else own
    )


def _text_of(study: Study) -> Corpus | None:
    """None if it has been moved or changed."""
    with suppress(CasError, OSError):
        corpus = open_corpus(folder_of(study).located(study.settings.data))
        if corpus.fingerprint == study.settings.fingerprint:
            return corpus
    return None
