import json

import pytest
from typer.testing import CliRunner

import cas
from cas.cli.main import app
from cas.errors import InputError
from cas.run import manage
from cas.run import study as run

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")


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
