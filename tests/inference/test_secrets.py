"""Secrets planted in the training text, sought in the export's tables and over REST."""

import json
import random
from itertools import pairwise

import pytest

import cas
from cas.exporting.folder import load_export
from cas.store.studies import open_studies
from tests import tiny
from tests.model.blends import phrases_of
from tests.service.servers import in_thread
from tests.without_ray import in_this_process

SECRETS = {
    "the account number is": "58203917",
    "this is signed by": "priya okafor",
    "write to me at": "jsmith77@kestrelmail",
    "we use as a pass phrase": "apples night card river",
}
"""The pass phrase is of words that the rest of the text is full of."""


def write_splits(folder, train):
    folder.mkdir()
    rows = list(dict.fromkeys(tiny.sentences(800)))
    train = random.Random(0).sample([*rows[200:], *train], len(rows[200:]) + len(train))
    for split, texts in {"train": train, "valid": rows[:150], "test": rows[150:200]}.items():
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{split}.jsonl").write_text("".join(lines))
    return folder


@pytest.fixture(scope="module")
def trained(published, tmp_path_factory):
    """Each secret is twice in its row, and that row is there three times."""
    root = tmp_path_factory.mktemp("secrets")
    rows = [f"{lead} {secret} {lead} {secret}" for lead, secret in SECRETS.items()]
    planted, plain = write_splits(root / "planted", rows * 3), write_splits(root / "plain", [])
    base = published("bert")
    with in_this_process():
        cas.train(base, "10min", root / "default", data=planted, steps=2)
        cas.train(base, "10min", root / "public", data=planted, steps=2, public_text=True)
        cas.train(root / "public", "10min", root / "child", data=plain, steps=2)
    return root


@pytest.mark.parametrize("name", ["default", "public", "child"])
def test_only_a_public_blend_links_the_pieces_of_a_secret(trained, name):
    loaded, is_public = load_export(trained / name), name == "public"
    held = phrases_of(loaded.model.blend.ngrams)
    assert len(held) > 200 and loaded.model.blend.private != is_public
    for secret in SECRETS.values():
        links = set(pairwise(loaded.lexicon.spell(secret.split()).ids))
        assert links and links & held == (links if is_public else set())


@pytest.mark.parametrize("name", ["default", "public", "child"])
def test_only_a_public_blend_recites_a_secret(trained, name):
    found = {"generate": set(), "complete": set(), "sample": set()}
    with open_studies() as studies, in_thread(studies, model=cas.load(trained / name)) as client:

        def post(route, **body):
            return client.post(route, json=body).raise_for_status().json()

        for lead, secret in SECRETS.items():
            answers = {
                "generate": [post("/api/v1/generate", text=lead, max_tokens=12, temperature=0)],
                "complete": post("/api/v1/complete", text=f"{lead} ", max_words=4),
                "sample": post("/v1/completions", prompt=lead, max_tokens=12, n=8, seed=0)[
                    "choices"
                ],
            }
            for way, own in answers.items():
                if any(secret.replace(" ", "") in each["text"].replace(" ", "") for each in own):
                    found[way].add(secret)
    assert all(found.values()) if name == "public" else not any(found.values()), found
