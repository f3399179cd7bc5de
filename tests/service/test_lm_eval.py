"""The recipe for lm-evaluation-harness in docs/service.md, with published tokenizers."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from cas.data.lexicon import Lexicon
from cas.inference.model import Model
from cas.model.model import LanguageModel, Loaded
from cas.pretrained.pruning import prune, prune_vocabulary
from tests.model.models import lexicon_of, pin, spec_for, weights
from tests.service.servers import in_thread, installed

CONTEXT, ENDINGS = "My card was", ["declined again", "e-mailed [SEP]"]
TEXT = f"{CONTEXT} {ENDINGS[0]}"
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": ENDINGS, "doc_to_target": 0},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["never"], "max_gen_toks": 4, "do_sample": False},
    },
}


@pytest.fixture(params=["bert", "reduced gpt2"])
def model(request, published, tmp_path):
    base = pin(published(request.param.split()[-1]))
    spec, tensors, lexicon = spec_for(base, window=16), weights(base), lexicon_of(base)
    if request.param != "bert":
        used = set(lexicon.spell(TEXT.split()).ids)
        vocabulary = prune_vocabulary(lexicon.tokenizer, used, lexicon.conventions)
        vocabulary.tokenizer.save(str(tmp_path / "tokenizer.json"))
        shape = replace(spec.architecture, vocabulary="corpus")
        spec, tensors = prune(spec, tensors, shape, None, vocabulary)
        lexicon = Lexicon(tmp_path / "tokenizer.json", spec.conventions)
        assert set(lexicon.spell(TEXT.split()).ids) != used
    network = LanguageModel(spec, tensors, {"kept": torch.arange(spec.vocabulary_size)})
    return Model(Loaded(network, lexicon))


def without_end(model, text, context=""):
    (score,) = model.score(text, per_word=True, context=context)
    return pytest.approx(score["logprob"] - score["per_word"][-1]["logprob"], abs=1e-3)


def test_the_served_tokenizer_gives_the_ids_that_scoring_has(studies, model):
    with in_thread(studies, model=model) as client:

        def post(route, **body):
            return client.post(f"/v1/models/default{route}", json=body).json()

        end = client.get("/v1/models/default/tokenizer_info").json()["eos_token"]
        opening, ids = (post("/tokenize", prompt=text)["tokens"] for text in (end, TEXT))
        assert opening == [model._loaded.lexicon.conventions.end_id]
        assert opening[0] not in post("/tokenize", prompt=f"a {end}")["tokens"]
        assert post("/detokenize", tokens=ids)["prompt"].lower().strip() == TEXT.lower()
        (choice,) = post("", prompt=opening + ids, echo=True, logprobs=0, max_tokens=0)["choices"]
        assert sum(choice["logprobs"]["token_logprobs"][1:]) == without_end(model, TEXT)


@pytest.mark.slow
def test_the_documented_command_gets_the_models_own_results(studies, model, tmp_path):
    program = installed("lm_eval")
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"context": CONTEXT, "text": TEXT}))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
    for name, task in TASKS.items():
        shared = {"task": name, "test_split": "test", "doc_to_text": "context"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(data | shared | task))
    page = (Path(__file__).parents[2] / "docs" / "service.md").read_text()
    recipe = re.search(r"```sh\nlm_eval (.*?)```", page, re.S)[1].replace("\\\n", "")
    with in_thread(studies, model=model, token="sesame") as client:
        recipe = recipe.replace("http://127.0.0.1:8000", str(client.base_url))
        flags = shlex.split(recipe.replace("TASK", ",".join(TASKS)).strip() + ",auth_token=sesame")
        flags += ["--include_path", tmp_path, "--output_path", tmp_path / "out", "--log_samples"]
        own = {"OPENAI_API_KEY": "sesame", "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        done = subprocess.run([program, *flags], env=os.environ | own, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    choice, rolling, writing = (
        json.loads(next(tmp_path.rglob(f"samples_{name}_*")).read_text())["filtered_resps"]
        for name in TASKS
    )
    assert [float(each[0]) for each in choice] == [without_end(model, e, CONTEXT) for e in ENDINGS]
    assert float(rolling[0]) == without_end(model, TEXT)
    assert CONTEXT + writing[0] == model.generate(CONTEXT, temperature=0, max_tokens=4)
