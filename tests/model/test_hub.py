"""Downloads, from a small imitation of the Hub on loopback."""

import json
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

import cas
from cas.errors import InputError
from cas.pretrained.hub import locate

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
HUGE = {"hidden_size": 4096, "num_hidden_layers": 500, "intermediate_size": 140_000}


@pytest.fixture
def fetched(tiny_base, tmp_path, monkeypatch):
    """The files that have been asked for. A repository's name says how it behaves."""
    asked, folder = [], tiny_base("llama")
    config = json.loads((folder / "config.json").read_text())
    changes = {"mamba": {"model_type": "mamba"}, "huge": HUGE}
    (lora := tmp_path / "lora").mkdir()
    (lora / "adapter_model.safetensors").write_text("weights")
    named = {"peft_type": "LORA", "base_model_name_or_path": "a/b", "revision": "v1"}
    (lora / "adapter_config.json").write_text(json.dumps(named))

    class Hub(BaseHTTPRequestHandler):
        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in (headers | {"Content_Length": len(body)}).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def do_GET(self):
            parts = self.path.partition("?")[0].strip("/").split("/")
            held = lora if "lora" in parts else folder
            if parts[0] == "api":
                files = [{"rfilename": file.name} for file in held.iterdir()]
                return self.answer(200, json.dumps({"id": "a/b", "siblings": files}).encode())
            _, name, _, revision, file = parts
            commit = COMMITS.get(revision, revision)
            if code := {"gated": "GatedRepo", "missing": "RepoNotFound"}.get(name):
                return self.answer(401, X_Error_Code=code)
            if commit not in COMMITS.values():
                return self.answer(404, X_Error_Code="RevisionNotFound")
            if not (held / file).exists():
                return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            asked.append(file)
            body = (held / file).read_bytes()
            if file == "config.json":
                body = json.dumps(config | changes.get(name, {})).encode()
            return self.answer(200, body, X_Repo_Commit=commit, ETag=sha256(body).hexdigest())

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield asked
        server.shutdown()


def test_a_revision_can_be_named_and_is_cached_apart(fetched):
    assert [locate(name).revision for name in ("a/b", "a/b@v1")] == [*COMMITS.values()]
    fetched.clear()
    assert (locate("a/b@v1").revision, fetched) == (COMMITS["v1"], [])


def test_a_folder_of_data_hides_no_hub_id(fetched, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/b", "a/missing"):
        (tmp_path / name).mkdir(parents=True)
    assert locate("a/b").revision == COMMITS["main"]
    with pytest.raises(InputError, match=r"no config\.json.*no such model"):
        locate("a/missing")


def test_an_adapter_comes_with_the_base_that_it_names(fetched):
    source = locate("a/lora")
    assert (source.folder, source.revision) == (locate("a/b@v1").folder, COMMITS["main"])
    assert (source.adapter / "adapter_model.safetensors").is_file()
    fetched.clear()
    assert (locate("a/lora"), fetched) == (source, [])


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("a/gated", "gated.*HF_TOKEN"),
        ("a/missing", "no such model.*HF_TOKEN"),
        ("a/b@v2", "no revision 'v2'"),
        ("a/mamba", "'mamba'.*state-space"),
        ("a/huge", r"needs [\d.]+ GB just to be loaded"),
    ],
)
def test_a_refusal_gives_its_cause_before_any_weights(
    fetched, without_ray, corpus_folder, name, says
):
    with pytest.raises(InputError, match=says):
        cas.search(name, "1min", data=corpus_folder, dry_run=True)
    with pytest.raises(InputError, match=says):
        cas.load(name)
    assert set(fetched) <= {"config.json"}


def test_offline_mode_is_named():
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        locate("a/b")
