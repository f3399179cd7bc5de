"""MLflow and optuna-dashboard, which `.ci/run` installs. Both stay on this machine."""

import os
import socket
import subprocess
import sys
from contextlib import closing, suppress
from importlib.util import find_spec
from random import Random

import httpx
import pytest

import cas
from cas.store.optuna_record import OptunaRecord
from cas.store.studies import open_studies
from tests.docs.blocks import ROOT, blocks_of
from tests.service.servers import until
from tests.store.records import planted

pytestmark = pytest.mark.slow


def need(*modules):
    if missing := [name for name in modules if not find_spec(name)]:
        refuse = pytest.fail if os.environ.get("CAS_TEST_SERVICES") == "required" else pytest.skip
        refuse(f"{missing[0]} is not installed: see .ci/run")


def test_the_documented_mlflow_callback_logs_every_trial(search, tmp_path, monkeypatch):
    need("mlflow", "optuna_integration")
    (block,) = (b for b in blocks_of(ROOT / "docs" / "python.md") if "MLflowCallback" in b.code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(cas, "search", lambda *_, data, **given: search(**given), raising=False)
    exec(block.code, {})
    runs = sys.modules["mlflow"].search_runs(experiment_names=["tracked"])[::-1]
    trials = cas.status("tracked")["trials"]
    assert len(trials) > 2 and (tmp_path / "mlflow.db").exists()
    assert list(runs["metrics.word_perplexity"]) == [each["word_perplexity"] for each in trials]
    assert list(runs["params.rnns"]) == [str(len(each["architecture"]["rnns"])) for each in trials]
    assert list(runs["tags.move"]) == [each["move"] for each in trials]


def test_optuna_dashboard_shows_the_parameters_and_finds_a_planted_effect(tmp_path):
    need("optuna_dashboard")
    storage = f"sqlite:///{tmp_path / 'cas.db'}"
    with open_studies(storage) as studies, closing(OptunaRecord(studies.database, "s")) as record:
        record.open()
        for trial in planted("rnn_position", Random(0)):
            record.record(trial)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = f"import sys; sys.path[:0] = {sys.path}; import optuna_dashboard as dashboard; "
    program += f"dashboard.run_server({storage!r}, '127.0.0.1', {port})"
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}/api", trust_env=False, timeout=60)

    def listed():
        assert server.poll() is None
        with suppress(httpx.ConnectError):
            return client.get("/studies").json()["study_summaries"]

    with client, subprocess.Popen([sys.executable, "-c", program]) as server:
        try:
            until(listed)
            place = f"/studies/{listed()[0]['study_id']}"
            study, ranked = (client.get(place + end).json() for end in ("", "/param_importances"))
        finally:
            server.kill()
    assert len(study["trials"]) == 60
    names = {each["name"] for each in study["intersection_search_space"]}
    assert {"rnn_position", "freeze_0", "steps"} < names and not names & {"base", "precision"}
    assert ranked["param_importances"][0][0]["name"] == "rnn_position"
