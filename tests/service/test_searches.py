"""Real searches, started, stopped and resumed through real servers."""

import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

import cas as cas_package
from cas.pretrained.hub import ALIASES
from cas.store.studies import open_studies
from tests.service.records import add_study
from tests.service.servers import as_command, in_thread, path, until

STUDIES = "/api/v1/studies"
NAME = "--debug ../<b>"
SEARCH = {"base": "model", "data": "text", "budget": "30min", "steps": 4, "strategy": "none"}


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_base, corpus_folder, small_space):
    folder = tmp_path_factory.mktemp("root")
    shutil.copytree(tiny_base("bert"), folder / "model")
    shutil.copytree(corpus_folder, folder / "text")
    shutil.copy(small_space, folder)
    return folder


@pytest.fixture
def searches(fresh_home):
    """Gives this test's search processes, and ends any that a failure leaves behind."""

    def find():
        found = psutil.process_iter(["cwd", "cmdline"])
        ours = (p for p in found if (p.info["cwd"] or "").startswith(str(fresh_home)))
        return [process for process in ours if "cas.run" in process.info["cmdline"]]

    yield find
    for process in find():
        process.kill()


def read(client, name=NAME):
    return client.get(path(name)).raise_for_status().json()


def test_a_search_outlives_its_server_and_can_be_stopped_and_resumed(root, searches, cas, tmp_path):
    flags = ("--data-root", root, "--max-searches", 1)
    with as_command(*flags) as client:
        assert not any("torch" in m.path or "ray" in m.path.split("/") for m in maps(client))
        body = SEARCH | {"study": NAME, "steps": 10**6}
        started = client.post(STUDIES, json=body, params={"wait": 0})
        assert (started.status_code, started.json()["state"]) == (202, "starting")
        assert client.get(started.headers["Location"]).json()["study"] == NAME
        assert client.get(path(NAME, "trials")).json() == {"items": [], "next": None}
    with as_command(*flags) as client:
        assert "--max-searches" in refused(client.post(STUDIES, json=SEARCH), 409)
        until(lambda: read(client)["trials"] or read(client)["error"])
        assert read(client)["state"] == "running"
        assert "exists already" in refused(client.post(STUDIES, json=body), 409)
        assert "running already" in refused(client.post(path(NAME, "resume")), 409)
        assert client.post(path(NAME, "stop")).json()["state"] == "stopped"
        more = client.post(path(NAME, "resume"), json={"add_budget": "1min"}, params={"wait": 300})
        assert (more.status_code, more.json()["state"]) == (200, "running")
        assert more.json()["budget"]["total_seconds"] == 31 * 60
        assert client.post(path(NAME, "stop")).json()["state"] == "stopped"
        until(lambda: not searches())
        cas("delete", "--", NAME)
        assert client.get(STUDIES).json() == []


def maps(client):
    return psutil.Process(client.process.pid).memory_maps()


def refused(response, status):
    assert response.status_code == status, response.text
    return response.json()["detail"]


@pytest.mark.slow
def test_a_polled_search_finishes_and_its_model_scores(root, searches, cas, tmp_path):
    with open_studies() as studies, in_thread(studies, root=root, most=1) as client:
        body = SEARCH | {"strategy": "coordinate", "steps": 2, "space": "small.toml"}
        started = client.post(STUDIES, json=body, params={"wait": 300})
        assert (started.status_code, started.json()["study"]) == (201, "model-text")
        until(lambda: read(client, "model-text")["state"] != "running")
        study = read(client, "model-text")
        assert study["state"] == "finished"
        assert [trial["number"] for trial in study["trials"]] == [*range(len(study["trials"]))]
        assert "add to its budget" in refused(client.post(path("model-text", "resume")), 409)
        text = {"study": "model-text", "texts": ["the cat", ""], "per_word": True}
        model = cas_package.load("model-text")
        assert client.post("/api/v1/score", json=text).json() == model.score(text["texts"], True)
    command = shlex.split(study["trials"][-1]["command"])
    assert (
        cas.json(*command[1:], "--steps", 1, cwd=tmp_path)["architecture"]
        == (study["trials"][-1]["architecture"])
    )


def test_a_search_that_is_refused_says_why_and_frees_its_place(studies, root, searches):
    (root / "blank.txt").write_text("\n")
    blank = SEARCH | {"data": "blank.txt", "study": "blank"}
    with in_thread(studies, root=root, most=1) as client:
        assert "budget" in refused(client.post(STUDIES, json=blank | {"budget": "soon"}), 422)
        assert "blank.txt" in refused(client.post(STUDIES, json=blank, params={"wait": 300}), 422)
        assert client.get(STUDIES).json() == []
        assert client.post(STUDIES, json=blank, params={"wait": 0}).status_code == 202
        until(lambda: read(client, "blank")["state"] == "failed")
        assert "blank.txt" in client.get(STUDIES).json()[0]["error"]
        assert cas_package.status("blank")["state"] == "failed"
        until(lambda: not searches())
        again = client.post(STUDIES, json=SEARCH | {"study": "blank"}, params={"wait": 0})
        assert again.json()["state"] == "starting"


def test_a_starting_search_can_be_stopped_and_shows_no_secret(
    root, searches, postgres_server, postgres_url, fresh_home
):
    password = postgres_server.password
    with as_command("--data-root", root, CAS_STORAGE=postgres_url, CAS_TOKEN="sesame") as client:
        started = client.post(STUDIES, json=SEARCH | {"study": NAME}, params={"wait": 0})
        (process,) = searches()
        assert password in process.environ()["CAS_STORAGE"]
        assert "CAS_TOKEN" not in process.environ()
        assert password not in " ".join([*process.cmdline(), client.said, started.text])
        assert process.cmdline()[-2:] == ["cas.run", NAME]
        assert "exists already" in refused(client.post(STUDIES, json=SEARCH | {"study": NAME}), 409)
        assert client.post(path(NAME, "stop")).json()["state"] == "stopped"
        until(lambda: not searches())
        assert [study["state"] for study in client.get(STUDIES).json()] == ["stopped"]
    files = [file for file in fresh_home.rglob("*") if file.is_file()]
    assert files and not any(password.encode() in file.read_bytes() for file in files)


def test_a_resume_that_is_killed_leaves_the_study_as_it_was(studies, searches):
    add_study(studies, NAME, state="stopped")
    with in_thread(studies, most=1) as client:
        assert client.post(path(NAME, "resume"), params={"wait": 0}).json()["state"] == "starting"
        searches()[0].kill()
        assert "before it began" in until(lambda: read(client)["error"])
        assert read(client)["state"] == "stopped"


def test_a_server_and_other_commands_can_create_one_database_at_once(cas, storage):
    command = cas.command("status", "--storage", storage)
    others = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
    with as_command("--storage", storage) as client:
        assert client.get(STUDIES).json() == []
    assert [other.wait() for other in others] == [0, 0]


def test_of_searches_asked_for_at_once_only_as_many_start_as_there_is_room_for(
    studies, root, drivers
):
    drivers.clear()
    with in_thread(studies, root=root, most=2) as client, ThreadPoolExecutor() as pool:
        start = partial(client.post, STUDIES, json=SEARCH, params={"wait": 0})
        answers = [each.result() for each in [pool.submit(start) for _ in range(5)]]
    assert sorted(each.status_code for each in answers) == [202, 202, 409, 409, 409]
    assert sorted(studies.names()) == ["model-text", "model-text-2"]


@pytest.mark.slow
def test_a_misspelt_base_is_named_and_the_base_is_chosen_for_each_seed(
    root, searches, tiny_base, tmp_path
):
    cached = tmp_path / "hub" / f"models--{ALIASES['bert-tiny'].replace('/', '--')}"
    shutil.copytree(tiny_base(), cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    body = {"data": "text", "budget": "30min", "steps": 1, "strategy": "none", "seeds": [7, 3]}
    flags = ("--data-root", root, "--max-searches", 1)
    with as_command(*flags, HF_HUB_CACHE=str(cached.parent)) as client:
        start = partial(client.post, STUDIES, params={"wait": 300})
        misspelt = start(json=body | {"base": "bert-tinny"})
        assert "bert-tiny" in refused(misspelt, 422) and misspelt.json()["key"] == "base"
        assert client.get(STUDIES).json() == []
        assert start(json=body | {"study": "s"}).json()["study"] == "s-seed7"
        until(lambda: client.get(path("s-seed3")).status_code == 200)
        assert "--max-searches" in refused(start(json=SEARCH), 409)
        until(lambda: not searches())
        (group,) = client.get("/api/v1/comparison", params={"study": "s"}).json()["groups"]
    found = [(each["seed"], each["state"], each["bases"]) for each in group["studies"]]
    assert found == [(3, "finished", ["bert-tiny"]), (7, "finished", ["bert-tiny"])]
    assert group["valid"]["seeds"] == 2 and all(each["choice"] for each in group["studies"])
