import json

import pytest
from typer.testing import CliRunner

import cas
from cas.cli.main import app
from cas.cli.progress import Display
from cas.errors import InputError
from cas.run import manage
from cas.run import study as run
from cas.store.studies import open_studies
from tests.service.records import add_study, make_trial

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")


def test_the_trials_of_every_seed_are_printed_once(capsys):
    trials = [make_trial(0, nats=5.0)]
    with open_studies() as studies, Display() as display:
        for name in ("s-seed0", "s-seed1"):
            display.studying(add_study(studies, name, trials))
            for spent_seconds in (1, 2):
                display.trials(trials, spent_seconds, 600)
    lines = capsys.readouterr().err.splitlines()
    assert sum("complete" in line and "148.41" in line for line in lines) == 2


def test_finished_seeds_are_shown_when_their_base_is_deleted_before_the_next(
    tiny_base, corpus_folder, tmp_path, monkeypatch
):
    cas.train(tiny_base(), "10min", tmp_path / "m", data=corpus_folder, study="parent", steps=2)
    start = run.start

    def then_delete_the_parent(request, studies, *others):
        study = start(request, studies, *others)
        manage.delete(studies, "parent")
        return study

    monkeypatch.setattr(run, "start", then_delete_the_parent)
    line = "search --base parent --seeds 0,1 --budget 10min --strategy start --steps 2 --json"
    result = CliRunner().invoke(app, [*line.split(), "--study", "s", "--data", str(corpus_folder)])
    assert isinstance(result.exception, InputError)
    assert "study" in str(result.exception)
    ((first,),) = (group["studies"] for group in json.loads(result.stdout)["groups"])
    assert (first["study"], first["state"]) == ("s-seed0", "finished")
