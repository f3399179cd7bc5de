"""Uploads, the data root's files, and removing studies."""

import json
import os
from dataclasses import replace

import pytest

from cas.run import manage
from cas.schemas.requests import NewStudy, StudyRequest
from cas_api import uploads
from cas_api.data_root import DataRoot
from tests.service.records import add_study
from tests.service.servers import in_thread, path


def upload(client, name, content=b"one two\n"):
    return client.post("/api/v1/uploads", params={"name": name}, content=content)


@pytest.mark.parametrize("name", ["../../x.txt", "..", "C:\\a\\*[1].txt", "é" * 300 + ".txt", "\0"])
def test_a_name_never_becomes_a_path(client, name):
    data = upload(client, name).json()["data"]
    assert uploads.path_of(data).parent.parent == uploads.folder()
    assert client.post("/api/v1/preview", json={"data": data}).json()["texts"] == ["one two"]
    outside = client.post("/api/v1/preview", json={"data": f"{data}/../../../cas.db"}).json()
    assert (outside["key"], "not on the server" in outside["detail"]) == ("data", True)


def test_a_studys_request_names_its_space_and_its_lists_as_uploads(studies, client):
    lists = [{"ref": "a b", "hyps": [{"text": "a b", "score": 0.5}, {"text": "a", "score": 1.0}]}]
    given = {"select": "wer", "tune_on": lists, "space": {"rnn": {"widths": [8]}}}
    first = manage.settings_for(StudyRequest.of(base="gpt2", budget="1h", **given))
    studies.update(add_study(studies, "study"), settings=first)
    asked = client.get(path("study", "request")).json()
    assert client.get(path("study", "request")).json() == asked
    assert set(uploads.listed()) == {asked["space"], asked["tune_on"]}
    assert json.loads(uploads.path_of(asked["tune_on"]).read_text()) == lists[0]
    assert manage.settings_for(DataRoot.at(None).confine(NewStudy(**asked))) == first


def test_an_upload_past_the_limit_leaves_nothing(studies, tmp_path):
    (root := tmp_path / "root/deep").mkdir(parents=True)
    for name in ("a.csv.gz", ".hidden.txt", "model.bin"):
        (root / name).touch()
    (root / "out.txt").symlink_to(__file__)
    with in_thread(studies, root=root.parent, upload_bytes=2 << 20) as client:
        kept = upload(client, "a.txt", bytes(2 << 20)).json()["data"]
        for body in (bytes(3 << 20), iter([bytes(3 << 20)])):
            assert upload(client, "b.txt", body).status_code == 413
        assert upload(client, "c.txt", b"").status_code == 422
        files = client.get("/api/v1/files").json()
    assert [*files.pop("uploaded_at")] == [kept]
    assert files == {"files": [kept, "deep/a.csv.gz"], "upload_limit_bytes": 2 << 20}
    assert len([*uploads.folder().iterdir()]) == 1


def test_a_study_is_removed_with_its_old_upload_unless_it_runs(studies, client):
    file = uploads.path_of(named := upload(client, "a.txt").json()["data"])
    os.utime(file.parent, (0, 0))
    study = add_study(studies, "a/b", state="running")
    data = replace(study.settings.data, paths=(str(file),))
    studies.update(study, settings=replace(study.settings, data=data))
    refused = client.delete("/api/v1/uploads", params={"data": named})
    assert (refused.status_code, "'a/b' needs" in refused.text) == (409, True)
    with studies.driving(study.key):
        upload(client, "b.txt")
        assert (client.delete(path("a/b")).status_code, file.exists()) == (409, True)
    assert [client.delete(path("a/b")).status_code for _ in range(2)] == [204, 404]
    assert (studies.names(), file.exists(), len(uploads.listed())) == ([], False, 1)


def test_no_answer_gives_the_servers_path_in_a_studys_error(studies, client):
    add_study(studies, "s", state="failed", error=f"Cannot read {uploads.folder()}/a/b.txt.")
    answers = [client.get(f"/api/v1/{at}") for at in ("studies", "studies/s", "comparison?study=s")]
    for answer in [*answers, client.post("/api/v1/studies/s/stop")]:
        assert "Cannot read upload:a/b.txt." in answer.text
        assert str(uploads.folder()) not in answer.text
