"""Reading studies and trials over HTTP."""

import csv
import io
import json
import math
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas.schemas.requests import NewStudy, Resumption
from cas.store.studies import open_studies
from cas_api.model_routes import ToContinue, ToScore
from cas_api.routes import PageQuery
from tests.service.records import START, add_study, make_trial, random_trials
from tests.service.servers import in_thread, path

ODD_NAMES = (
    "<script>alert(1)</script>", "=1+1", "../x", "a", "a/trials", "a%2Ftrials", "/", "100% ü?#&+",
)  # fmt: skip


def strict_json(response):
    assert response.status_code == 200, response.text
    return json.loads(response.text, parse_constant=pytest.fail)


def test_a_study_reads_as_it_does_on_the_command_line(studies, client):
    add_study(studies, "study", random_trials(12))
    answer = client.get(path("study")).json()
    assert (
        answer["trials"][1]
        == client.get(path("study", "trials", answer["trials"][1]["number"])).json()
    )
    for trial in answer["trials"] + answer["waiting"]:
        del trial["command"]
    assert answer == studies.view("study").plain()


def test_trials_are_filtered_sorted_and_paged(storage):
    with open_studies(storage) as studies, in_thread(studies) as client:
        add_study(studies, "study", random_trials(80))
        query = {"state": ["complete", "pruned"], "rnn": "lstm", "sort": "-word_perplexity"}
        whole = client.get(path("study", "trials"), params=query).json()
        first = client.get(path("study", "trials"), params=query | {"limit": 4}).json()
        rest = client.get(path("study", "trials"), params=query | {"cursor": first["next"]}).json()
    assert re.fullmatch(r"[\w-]+", first["next"], re.ASCII)
    assert first["items"] + rest["items"] == whole["items"]
    assert whole["next"] is None
    assert all("lstm" in trial["layers"] for trial in whole["items"])
    figures = [trial["word_perplexity"] for trial in whole["items"]]
    assert figures == sorted(figures, reverse=True)


def test_any_name_finds_its_own_study(studies, client):
    for name in ODD_NAMES:
        add_study(studies, name, [make_trial(0, state="failed", error=name)])
    assert [each["study"] for each in client.get("/api/v1/studies").json()] == [*ODD_NAMES[::-1]]
    for name in ODD_NAMES:
        assert client.get(path(name)).json()["study"] == name
        assert client.get(path(name, "trials", 0)).json()["error"] == name
        assert client.post(path(name, "stop")).json()["state"] == "finished"


@pytest.mark.parametrize("figure", [math.nan, math.inf, -math.inf])
def test_figures_that_are_not_finite_give_valid_json(studies, client, figure):
    add_study(studies, "odd", [make_trial(n, nats=figure, gain=figure) for n in range(3)])
    add_study(studies, "empty")
    assert len(strict_json(client.get("/api/v1/studies"))) == 2
    assert strict_json(client.get(path("empty", "trials"))) == {"items": [], "next": None}
    assert strict_json(client.get(path("odd")))["trials"][1]["verdict"]["measured"]["mean"] is None
    page = strict_json(client.get(path("odd", "trials"), params={"sort": "word_perplexity"}))
    assert len(page["items"]) == 3


def test_csv_holds_every_match_and_no_formula(studies, client):
    odd = make_trial(600, replace(START, base="=cmd()"), state="failed", error='@a,"b"\nc')
    add_study(studies, "study", [*(make_trial(n, gain=-0.5) for n in range(600)), odd])
    response = client.get(path("study", "trials.csv"))
    rows = list(csv.DictReader(io.StringIO(response.text)))
    assert response.headers["content-type"].startswith("text/csv")
    assert [int(row["number"]) for row in rows] == list(range(601))
    assert (rows[1]["gain"], float(rows[1]["word_perplexity"])) == ("-0.5", math.exp(5))
    assert (rows[-1]["base"], rows[-1]["error"]) == ("'=cmd()", '\'@a,"b"\nc')
    failed = client.get(path("study", "trials.csv"), params={"state": "failed"})
    assert len(list(csv.DictReader(io.StringIO(failed.text)))) == 1


@pytest.mark.parametrize(
    ("tail", "status", "says"),
    [
        ("stduy", 404, "Did you mean 'study'"),
        ("%00/trials", 404, "no study"),
        ("study/trials/7", 404, "no trial 7"),
        (f"study/trials/{2**70}", 404, "no trial"),
        ("study/trials?limit=0", 422, "limit"),
        ("study/trials?stat=failed", 422, "stat: no such key"),
        ("study/trials?cursor=abc", 422, "cursor"),
    ],
)
def test_a_mistake_is_named(studies, client, tail, status, says):
    add_study(studies, "study", random_trials(3))
    response = client.get(f"/api/v1/studies/{tail}")
    assert response.status_code == status
    assert says in response.json()["detail"]


def test_no_request_breaks_the_server(studies, tmp_path):
    add_study(studies, "study", random_trials(3))
    text = st.text(st.characters(), max_size=20) | st.sampled_from(("study", "5min", "x" * 999))
    values = text | st.integers() | st.floats() | st.none() | st.lists(text, max_size=2)
    routes = {
        "/api/v1/studies": (NewStudy, {"base": "gpt2", "budget": "1h"}),
        path("study", "resume"): (Resumption, {}),
        "/api/v1/score": (ToScore, {"texts": []}),
        "/api/v1/predict": (ToContinue, {"text": ""}),
    }

    @given(st.data())
    def check(data):
        for route, (kind, sound) in routes.items():
            keys = st.sampled_from([*kind.model_fields, "\ud800"])
            body = json.dumps(sound | data.draw(st.dictionaries(keys, values, max_size=2)))
            answer = client.post(route, content=body, headers={"Content-Type": "application/json"})
            assert answer.status_code in (404, 409, 422), answer.text
        keys = st.sampled_from([*PageQuery.model_fields])
        query = data.draw(st.dictionaries(keys, st.text() | st.integers(), max_size=2))
        assert client.get(path("study", "trials"), params=query).status_code in (200, 422)

    with in_thread(studies, root=tmp_path) as client:
        check()


def test_a_database_outage_is_a_503_without_the_password(postgres_server, postgres_url):
    with open_studies(postgres_url) as studies, in_thread(studies) as client:
        postgres_server.stop()
        try:
            answers = [client.get("/health"), client.get("/api/v1/studies")]
        finally:
            postgres_server.start()
        assert [answer.status_code for answer in answers] == [503, 503]
        assert not any(postgres_server.password in answer.text for answer in answers)
        assert client.get("/api/v1/studies").json() == []
