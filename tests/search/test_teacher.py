"""A teacher's text, from a tiny real decoder. Some tests add lines to what it samples."""

import json
import signal
from itertools import pairwise

import pytest

import cas
from cas.data.sources import DataSpec, open_corpus
from cas.errors import DamagedFileError, InputError
from cas.exporting.folder import load_export
from cas.run import manage, teaching
from cas.run.driver import Driver
from cas.store.folder import folder_of
from cas.store.studies import open_studies
from cas_workers.jobs import Report, WriteJob
from cas_workers.training import teacher
from tests import tiny
from tests.inference.test_secrets import SECRETS, write_splits
from tests.model.blends import phrases_of
from tests.without_ray import InThread

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")


def stored(name="s"):
    with open_studies() as studies:
        return studies.get(name), studies.trials(studies.get(name))


def lines_of(name="s"):
    return [*folder_of(stored(name)[0]).teacher_lines()]


def latest_trial(trials, saved, **_):
    return next((trial for trial in [*trials][::-1] if trial.number in saved), None)


@pytest.fixture
def also_writes(monkeypatch):
    sampled = teacher._sampled_lines

    def add(lines):
        monkeypatch.setattr(teacher, "_sampled_lines", lambda *given: sampled(*given) + lines)

    return add


@pytest.fixture
def search(tiny_base, corpus_folder):
    def run(study="s", **options):
        usual = {"data": corpus_folder, "steps": 2, "strategy": "start", "blend": "none"}
        options = usual | {"teacher": str(tiny_base("llama"))} | options
        return cas.search(tiny_base(), "10min", study=study, **options)

    return run


def test_its_gain_is_measured_against_a_control_and_credited_to_it(
    tiny_base, tmp_path, also_writes, fresh_home
):
    # The real text lacks a verb that the held-out text is full of, and the teacher knows it.
    rows = list(dict.fromkeys(tiny.sentences(3000)))
    known, new = ([row for row in rows if ("lost" in row) == has] for has in (False, True))
    (data := tmp_path / "text").mkdir()
    for split, own in {"train": known[:300], "valid": new[:20], "test": new[20:24]}.items():
        (data / f"{split}.txt").write_text("\n".join(own) + "\n")
    also_writes([row.upper() + "!" for row in new[:24]] + ["we lost", "lost it", "so lost"] * 100)
    made = cas.train(
        tiny_base(), "10min", tmp_path / "model", data=data, steps=12, study="s",
        teacher=str(tiny_base("llama")), public_text=True,
    )  # fmt: skip
    study, (control, taught) = cas.status("s"), stored()[1]
    assert (control.proposal.taught, taught.proposal.taught, made["trial"]) == (False, True, 1)
    assert control.architecture == taught.architecture
    assert control.progress.steps == taught.progress.steps
    steps = {step["cause"]: step for step in study["gains"]}
    assert steps["training"]["word_perplexity"] == pytest.approx(control.word_perplexity)
    gain = 1 - taught.word_perplexity / control.word_perplexity
    assert steps["teacher"]["gain"] == pytest.approx(gain) and gain > 0 and "moves" not in steps
    assert made["valid"]["nats"] == pytest.approx(
        cas.evaluate(tmp_path / "model", data)["nats"], rel=1e-4
    )

    assert "text by | `tiny-llama" in (tmp_path / "model" / "README.md").read_text()

    written = {line.lower().rstrip("!") for line in lines_of()}
    assert "so lost" in written and not written & set(new[:24])
    assert [each.name for each in folder_of(stored()[0]).path.iterdir()] == ["teacher"]
    cas.export(tmp_path / "model", tmp_path / "arpa", format="arpa")
    assert "lost" in (tmp_path / "arpa" / "unigrams.txt").read_text().split()
    with open_studies() as studies:
        manage.delete(studies, "s")
    assert not [*fresh_home.glob("studies/*"), *fresh_home.glob("cache/tokens*/*/train.ids")]


@pytest.mark.parametrize("is_public", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_secret_that_it_repeats_still_counts_as_one_document(
    is_public, published, tiny_base, tmp_path, also_writes, monkeypatch
):
    rows = [f"{lead} {secret}" for lead, secret in SECRETS.items()]
    data, fresh = write_splits(tmp_path / "text", rows), "purple elephants"
    around = [(a, b) for a in tiny.SUBJECTS for b in ("quince", "walrus", "zither", "fjord")]
    also_writes(rows + [f"{a} {s} {b}" for s in (*SECRETS.values(), fresh) for a, b in around])
    # Whichever run is better, the blend of the taught one is what is on trial.
    for module in ("cas.run.trial_log", "cas.controller.search.state"):
        monkeypatch.setattr(f"{module}.best_trial", latest_trial)
    given = {"data": data, "steps": 2, "teacher": str(tiny_base("llama")), "study": "s"}
    cas.train(published("bert"), "10min", tmp_path / "model", public_text=is_public, **given)
    loaded = load_export(tmp_path / "model")
    held = phrases_of(loaded.model.blend.ngrams)
    assert tuple(loaded.lexicon.spell(fresh.split()).ids) in held
    assert set(rows) & set(lines_of()) == (set(rows) if is_public else set())
    for secret in SECRETS.values():
        links = set(pairwise(loaded.lexicon.spell(secret.split()).ids))
        assert links & held == (links if is_public else set())


@pytest.mark.slow
def test_a_resumed_study_writes_only_what_is_missing(search, monkeypatch):
    whole, sampled, calls = search("whole", workers=2), teacher._sampled_lines, []
    obey = Driver._obey_any_stop

    def stop_after_a_shard(driver):
        driver._supervisor.stops = int(driver._log.folder.teacher_shard(0).exists())
        obey(driver)

    def counted(*given):
        calls.append(given)
        return sampled(*given)

    monkeypatch.setattr(teacher, "_sampled_lines", counted)
    with monkeypatch.context() as patch:
        patch.setattr(Driver, "_obey_any_stop", stop_after_a_shard)
        assert search()["state"] == "stopped"
    assert stored()[0].plan.teaching_to_come
    resumed, folder = cas.resume("s"), folder_of(stored()[0])
    assert len(calls) == len([*folder.path.glob("teacher/*")]) >= 4
    assert lines_of() == lines_of("whole") != []
    figures = [[trial["word_perplexity"] for trial in each["trials"]] for each in (whole, resumed)]
    assert figures[0] == figures[1] and len(figures[0]) == 2
    assert not any(file.exists() for file in folder.teacher_weights)
    folder.teacher_shard(1).write_text('{"text": "cut sh')
    with pytest.raises(DamagedFileError, match=r"text-1\.jsonl is damaged"):
        lines_of()


@pytest.mark.slow
def test_a_writer_that_is_lost_keeps_its_shards_and_its_deadline(search, monkeypatch):
    submit, poll, jobs, calls = InThread.submit, InThread.poll, [], []

    def timed(executor, ticket, job):
        jobs.extend([job] * isinstance(job, WriteJob))
        submit(executor, ticket, job)

    def losing_the_first(executor):
        lost = Report(state="waiting", lost="died")
        return [
            (n, lost if len(jobs) == 1 and r.state == "complete" else r) for n, r in poll(executor)
        ]

    monkeypatch.setattr(teaching.Teacher, "_hold", lambda *_: 500)
    monkeypatch.setattr(InThread, "submit", timed)
    monkeypatch.setattr(InThread, "poll", losing_the_first)
    monkeypatch.setattr(teacher, "_sampled_lines", lambda *_: calls.append(1) or ["so lost"])
    search(steps=1)
    first, again = jobs
    assert again.seconds < first.seconds and len(calls) == len(first.shards)
    assert again.made_at + again.seconds == pytest.approx(first.made_at + first.seconds, abs=1e-3)


@pytest.mark.slow
def test_a_stop_does_not_wait_for_its_download(search, monkeypatch):
    def download(name, meter):
        pinned.append(name)
        if pinned[1:]:  # The first is the plan's.
            signal.raise_signal(signal.SIGINT)
            pytest.fail("The download went on.")
        return pin(name, meter)

    pin, pinned = teaching._pinned, []
    monkeypatch.setattr(teaching, "_pinned", download)
    assert search(steps=1)["state"] == "stopped" and stored()[0].plan.teaching_to_come


@pytest.mark.slow
def test_a_data_parallel_group_fine_tunes_it_and_each_worker_writes(
    background, tiny_base, corpus_folder, tmp_path
):
    flags = ["--base", tiny_base(), "--teacher", tiny_base("llama"), "--data", corpus_folder]
    flags += ["--budget", "20min", "--steps", 4, "--blend", "none", "--out", tmp_path / "model"]
    running = background("train", *flags, "--study", "s", "--workers", 2, study="s")
    said = running.process.communicate(timeout=900)[1]
    assert running.process.returncode == 0, said
    study, trials = stored()
    assert [trial.state for trial in trials] == ["complete"] * 2 and trials[1].proposal.taught
    assert len([*folder_of(study).path.glob("teacher/*")]) >= 4


@pytest.mark.slow
def test_a_teacher_that_fails_costs_the_study_nothing_but_time(search, monkeypatch):
    monkeypatch.setattr(teacher, "_sampled_lines", lambda *_: 1 / 0)
    study = search(steps=1)
    assert (study["state"], len(study["trials"])) == ("finished", 1)
    assert any("was given up. ZeroDivisionError" in each for each in study["warnings"])


@pytest.mark.slow
def test_the_group_trains_on_what_a_teacher_wrote_before_it_failed(
    tiny_base, corpus_folder, tmp_path, monkeypatch
):
    shards, kinds, start = [["we lost", "lost it", "so lost"] * 100], [], Driver._start
    monkeypatch.setattr(teacher, "_sampled_lines", lambda *_: shards.pop())
    monkeypatch.setattr(InThread, "become", lambda executor, kind: setattr(executor, "kind", kind))
    monkeypatch.setattr(
        Driver, "_start", lambda own, *more: kinds.append(own._executor.kind) or start(own, *more)
    )
    given = {"data": corpus_folder, "steps": 2, "blend": "none", "teacher": str(tiny_base("llama"))}
    cas.train(tiny_base(), "10min", tmp_path / "model", workers=2, public_text=True, **given)
    assert kinds == ["train", "train"]


def test_only_a_published_decoder_may_teach(search, tiny_base, tmp_path):
    with pytest.raises(InputError, match="cannot be a teacher") as refusal:
        search(teacher=str(tiny_base("bert")))
    assert refusal.value.key == "teacher" and not cas.status()


def test_a_toy_base_gets_no_teacher_whatever_the_budget(tiny_base, corpus_folder, monkeypatch):
    monkeypatch.setattr(teaching, "locate", None)
    plan = cas.search(tiny_base(), "10h", data=corpus_folder, dry_run=True)
    assert "learns the training text" not in plan["bases"][0]["search"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["txt", "jsonl"])
def test_it_writes_in_the_form_of_the_corpus(layout, search, tmp_path):
    rows = [row.upper().replace("BANK", "<unk>") for row in dict.fromkeys(tiny.sentences(900))]
    text = rows if layout == "txt" else [json.dumps({"text": row}) for row in rows]
    (data := tmp_path / f"text.{layout}").write_text("\n".join(text) + "\n")
    search(data=data, steps=40)
    words = [word for line in lines_of() for word in line.split()]
    assert "<unk>" in words and all(word == word.upper() for word in words if word != "<unk>")
    real = {word for row in rows for word in row.split()}
    assert sum(word in real for word in words) > 0.8 * len(words)
    splits = open_corpus(DataSpec(paths=(str(data),))).splits
    assert not {each.text for split in ("valid", "test") for each in splits[split]()} & {
        *lines_of()
    }
