"""Tiny random models with real published tokenizers, which are downloaded once from the Hub."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests import tiny

_SHAPE = {
    "hidden_size": tiny.WIDTH,
    "num_hidden_layers": tiny.DEPTH,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 96,
}
REPOSITORIES = {
    "bert": ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", _SHAPE),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", "AutoModelForMaskedLM", _SHAPE),
    "gpt2": (
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        {"n_embd": tiny.WIDTH, "n_layer": tiny.DEPTH, "n_head": 4, "n_positions": 96},
    ),
    "llama": (
        "HuggingFaceTB/SmolLM2-135M",
        "AutoModelForCausalLM",
        _SHAPE | {"num_key_value_heads": 2, "head_dim": 8},
    ),
    "whisper": (
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1},
    ),
    "wav2vec2": (
        "facebook/wav2vec2-base-960h",
        "AutoModelForCTC",
        {"hidden_size": 48, "num_hidden_layers": 1, "conv_dim": [8] * 7},
    ),
}
_FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt"]
_SPEECH_FILES = ["preprocessor_config.json", "normalizer.json", "generation_config.json"]
_DOWNLOAD = (
    "import sys; from huggingface_hub import snapshot_download; "
    "print(snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
)


def _download(repository, patterns=_FILES):
    """In a process of its own, since the tests themselves keep the Hub offline."""
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-c", _DOWNLOAD, repository, *patterns]
    done = subprocess.run(command, env=online, capture_output=True, text=True, timeout=300)
    if done.returncode:
        refuse = pytest.fail if os.environ.get("CAS_TEST_SERVICES") == "required" else pytest.skip
        refuse(f"Cannot download the tokenizer of {repository}: {done.stderr[-200:]}")
    return Path(done.stdout.splitlines()[-1])


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Gives the folder of such a model, for a key of `REPOSITORIES`."""

    @cache
    def folder(family):
        import torch
        import transformers

        repository, model_class, shape = REPOSITORIES[family]
        more = _SPEECH_FILES * (family in ("whisper", "wav2vec2"))
        source = _download(repository, _FILES + more)
        path = tmp_path_factory.mktemp(f"published-{family}")
        for file in (file for pattern in _FILES for file in source.glob(pattern)):
            shutil.copyfile(file, path / file.name)
        config = transformers.AutoConfig.from_pretrained(path, initializer_range=0.1, **shape)
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        getattr(transformers, model_class).from_config(config).float().save_pretrained(path)
        for file in (file for name in more for file in source.glob(name)):
            shutil.copyfile(file, path / file.name)
        return path

    return folder
