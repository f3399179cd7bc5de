"""Creating, reading and deleting studies, their trials and their files."""

from dataclasses import replace

import pytest
from safetensors.numpy import save_file

from cas.errors import ConflictError, InputError, NotFoundError
from cas.files import PARTIAL
from cas.records.studies import Best
from cas.store.folder import StudyFolder, folder_of
from cas.store.studies import open_studies, starting
from cas.values import to_json
from tests.store.records import ARCHITECTURE, METRICS, START, create, trial

AWKWARD_NAMES = [
    "<script>alert(1)</script>",
    "=1+1",
    "../x",
    "'; DROP TABLE cas_studies; --",
    "猫%",
]


def test_what_is_saved_is_read_back_by_another_connection(studies, storage):
    trials = [trial(0), trial(1, "pruned"), trial(2, "failed"), trial(3, "waiting")]
    best = Best(trial=0, architecture=ARCHITECTURE, valid=METRICS)
    study = create(studies)
    studies.save(study, [trial(0, "running")])
    studies.save(study, reversed(trials), best=to_json(best), state="finished", spent_seconds=0.1)
    with open_studies(storage) as other:
        found = other.get("study")
        assert found == replace(study, best=best, state="finished", spent_seconds=0.1)
        assert other.trials(found) == trials


def test_a_save_that_fails_writes_nothing(studies):
    def failing():
        yield trial(0)
        raise KeyboardInterrupt

    study = create(studies)
    with pytest.raises(KeyboardInterrupt):
        studies.save(study, failing())
    assert studies.trials(study) == []


def test_names_stay_text_and_never_become_paths(studies, fresh_home):
    for number, name in enumerate(AWKWARD_NAMES):
        create(studies, name, f"key{number}")
        assert folder_of(studies.get(name)).path == fresh_home / "studies" / f"key{number}"
    assert [study.name for study in studies.all()] == AWKWARD_NAMES[::-1]
    assert not any(map(studies.find, ["%", "a\0b", "\ud800", "x" * 999, ""]))


def test_a_taken_name_is_refused_and_a_mistyped_one_gets_a_hint(studies):
    create(studies, "bert-ptb")
    with pytest.raises(ConflictError, match="exists already"):
        create(studies, "bert-ptb", "other")
    with pytest.raises(NotFoundError, match="Did you mean 'bert-ptb'"):
        studies.get("bert-pbt")


def test_deleting_a_study_leaves_the_others(studies):
    kept, gone = create(studies, "kept", "a"), create(studies, "gone", "b")
    for study in (kept, gone):
        studies.save(study, [trial(0)])
    studies.delete(gone)
    assert studies.names() == ["kept"]
    assert studies.trials(kept) == [trial(0)]
    assert studies.trials(create(studies, "gone", "c")) == []


def test_a_beat_stores_the_spending_and_brings_a_request_to_stop(studies):
    study = create(studies)
    assert not studies.beat(study, 1.5)
    studies.update(study, stop_requested=True)
    assert studies.beat(study, 2.5)
    assert studies.get("study").spent_seconds == 2.5
    studies.update(study, **starting(START))
    assert not studies.beat(study, 3.5)


def test_a_study_in_a_newer_format_is_refused_by_name(studies):
    studies.update(create(studies, "future"), format=99)
    with pytest.raises(InputError, match=r"'future' is in format 99.*Upgrade CAS"):
        studies.get("future")


def test_a_folder_keeps_only_what_is_needed(tmp_path):
    folder = StudyFolder(tmp_path / "study")
    (tmp_path / "pinned").mkdir()
    (tmp_path / "pinned" / "weights").write_text("base")
    folder.adopt_base(0, tmp_path / "pinned")
    (tmp_path / "pinned" / "weights").unlink()
    for number in (1, 2, 10):
        save_file({}, folder.checkpoint(number), {"cas": '{"progress": {}}'})
        folder.snapshot(number).touch()
    (folder.path / f".trial-3.safetensors.77{PARTIAL}").touch()

    folder.keep_only({1, 10})
    folder.clear_leftovers()
    assert folder.checkpoints() == {1, 10}
    kept = {folder.base(0), folder.checkpoint(1), folder.checkpoint(10)}
    assert set(folder.path.iterdir()) == kept
    assert (folder.base(0) / "weights").read_text() == "base"
    folder.delete()
    assert not folder.path.exists()
