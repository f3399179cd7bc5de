import io
import multiprocessing
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import cas
from tests.formats import conftest as formats
from tests.formats.arpa import Arpa
from tests.service.servers import path, until

run_cards = formats.run_cards


@pytest.fixture
def best(studies, tiny_base, corpus_folder, without_ray):
    given = {"data": corpus_folder, "study": "done", "steps": 2, "strategy": "start"}
    return cas.search(tiny_base(), "10min", **given)["best"]


def test_a_download_is_the_studys_export(
    best, client, corpus_folder, fresh_home, tiny_base, tmp_path, monkeypatch
):
    shutil.copytree(tiny_base("gpt2"), tmp_path / "done")  # A name over REST is never a folder.
    monkeypatch.chdir(tmp_path)
    answer = client.get(path("done", "export"), params={"blend": "none"})
    assert answer.status_code == 200, answer.text
    zipfile.ZipFile(io.BytesIO(answer.content)).extractall(tmp_path)
    assert best["blend"] and not (tmp_path / "model" / "blend.safetensors").exists()
    nats = cas.evaluate(tmp_path / "model", corpus_folder)["nats"]
    assert nats == pytest.approx(best["network"]["valid"]["nats"], rel=1e-5)
    until(lambda: not any((fresh_home / "cache" / "exports").iterdir()))


def test_a_refusal_and_a_crash_each_get_their_answer(best, client):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(client.get, path("done", "export"))
        (child,) = until(multiprocessing.active_children)
        child.kill()
    assert answer.result().status_code == 500 and "ended early" in answer.result().text
    refusal = client.get(path("done", "export"), params={"format": "transformers"})
    assert refusal.status_code == 422 and "onnx" in refusal.text


@pytest.mark.slow
def test_each_kind_of_download_loads_and_scores(
    client, tiny_base, corpus_folder, without_ray, run_cards, tmp_path
):
    given = {"data": corpus_folder, "steps": 1, "strategy": "none", "target": "transformers"}
    cas.search(tiny_base("gpt2"), "10min", study="done", **given)
    folders = {form: tmp_path / form / "model" for form in ("cas", "transformers", "onnx", "arpa")}
    for form, folder in folders.items():
        answer = client.get(path("done", "export"), params={"format": form}).raise_for_status()
        zipfile.ZipFile(io.BytesIO(answer.content)).extractall(folder.parent)
    (own,) = cas.load("done").score("a sentence to score")
    assert cas.load(folders.pop("cas")).score("a sentence to score") == [own]
    assert Arpa(folders.pop("arpa")).line_probs(["the"])[0] > 0
    assert run_cards(folders.values()) == pytest.approx([own["logprob"]] * 2, abs=3e-3)
