"""Who may ask, how much, and about which files."""

import socket

import pytest

from cas.errors import InputError
from cas.schemas.requests import NewStudy
from cas_api import server
from cas_api.data_root import DataRoot
from cas_api.guards import MAX_BODY_BYTES
from tests.service.servers import in_thread

STUDIES = "/api/v1/studies"
SOUND = {"base": "gpt2", "budget": "1h"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.example"])
def test_only_loopback_is_served_without_a_token(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It listened."))
    with pytest.raises(InputError, match="CAS_TOKEN"):
        server.listen(host, 0, None)


def test_a_port_in_use_is_named(cas, client):
    done = cas("serve", "--port", client.base_url.port, status=2)
    assert "--port" in done.stderr


def test_a_token_guards_every_route_with_data(studies):
    with in_thread(studies, token="open sesame") as client:
        assert client.get(STUDIES, headers={"Host": "cas.example"}).status_code == 200
        for wrong in ("Bearer open", "Bearer", "Basic open sesame", b"Bearer \xff"):
            assert client.get(STUDIES, headers={"Authorization": wrong}).status_code == 401
        del client.headers["Authorization"]
        for public in ("/health", "/", "/static/dashboard.js", "/docs"):
            assert client.get(public).status_code == 200
        routes = client.get("/openapi.json").json()["paths"]
        for route in routes.keys() - {"/health"}:
            for method in routes[route]:
                assert client.request(method, route).status_code == 401, route
        assert client.get("/%61pi/v1/studies").status_code == 401


def test_other_sites_pages_are_refused(client):
    port = client.base_url.port
    for headers in (
        {"Host": f"site.example:{port}"},
        {"Host": "127.0.0.1.site.example"},
        {"Host": "["},
        {"Origin": "http://site.example"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert client.get(STUDIES, headers=headers).status_code == 403, headers
        assert client.post(STUDIES, json=SOUND, headers=headers).status_code == 403, headers
    for host in (f"localhost:{port}", f"[::1]:{port}"):
        own = {"Host": host, "Origin": f"http://{host}"}
        assert client.get(STUDIES, headers=own).status_code == 200
    followed_link = client.get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert (followed_link.status_code, followed_link.headers["X-Frame-Options"]) == (200, "DENY")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused(client, chunked):
    body = b" " * (MAX_BODY_BYTES + 1)
    response = client.post(STUDIES, content=iter([body]) if chunked else body)
    assert response.status_code == 413
    assert str(MAX_BODY_BYTES) in response.json()["detail"]


def test_a_request_cannot_choose_a_cluster_or_a_database(client):
    for key in ("ray_address", "storage"):
        response = client.post(STUDIES, json=SOUND | {key: "local"})
        assert response.status_code == 422
        assert response.json()["detail"].startswith(f"{key}: no such key")


@pytest.fixture
def root(tmp_path):
    """Beside it lies `root[1]-private`, to which some of its links lead."""
    root, private = tmp_path / "root[1]", tmp_path / "root[1]-private"
    for folder in (root / "texts", root / "model", root / "leaky", private):
        folder.mkdir(parents=True)
        (folder / "a.txt").write_text("format = 1")
    (root / "model" / "config.json").write_text("{}")
    (root / "link").symlink_to(private)
    (root / "leaky" / "b.txt").symlink_to(private / "a.txt")
    return root


def confine(root, data="ptb", **values):
    request = NewStudy(data=data, **SOUND | values)
    return DataRoot.at(root).confine(request)


def test_a_folder_of_data_hides_no_study_of_its_name(root):
    assert confine(root, base="texts").bases == ["texts"]


def test_paths_start_from_the_root(root):
    request = confine(root, "texts", base="model,google/bert,gpt2", space="texts/a.txt")
    assert request.bases == [str(root / "model"), "google/bert", "gpt2"]
    assert request.space == str(root / "texts" / "a.txt")
    for data in ("texts", "te*/*.txt", str(root / "texts")):
        assert confine(root, data).data_spec.files() == [root / "texts" / "a.txt"]


@pytest.mark.parametrize("key", ["data", "base", "teacher", "space"])
def test_nothing_outside_the_root_can_be_named_or_probed(root, key):
    private = f"{root}-private"
    paths = [private, f"{private}/a.txt", f"{private}/missing", "../root[1]-private", "*/../.."]
    paths += ["./link", "./link/a.txt", "./link/missing", "./leaky/b.txt"]
    paths += {"data": ["leaky", "l*/a.txt", "**/*.txt"], "base": ["leaky", "link"]}.get(key, [])
    for given in paths:
        with pytest.raises(InputError, match="leads outside"):
            confine(root, **{key: given})


@pytest.mark.parametrize("key", ["data", "base", "teacher", "space"])
def test_a_missing_file_is_refused_and_so_is_any_without_a_root(root, key):
    for given in ("./missing", "~/a.txt", "x" * 999):
        with pytest.raises(InputError, match="under --data-root"):
            confine(root, **{key: given})
    with pytest.raises(InputError, match="offers no files"):
        confine(None, **{key: str(root / "texts")})
    assert confine(None, space="paper").data_spec.paths == ("ptb",)
