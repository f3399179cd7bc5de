"""Every example on a model's card runs, and prints the score that CAS gives."""

import shutil

import pytest

import cas
from tests import tiny
from tests.docs.blocks import Block, blocks_of
from tests.docs.workspace import add_to_hub_cache, write_named_files

SENTENCE = "a sentence to score"
TOKENIZERS = {"wordpiece": "bert-tiny", "byte_bpe": "distilgpt2", "unigram": "tiny/unigram"}
SPECIAL = "the [SEP] and <|endoftext|> are text, but not <unk> here"
CASES = [
    (tokenizer, vocabulary, form)
    for tokenizer in TOKENIZERS
    for vocabulary in ("whole", "corpus")
    for form in ("cas", "transformers", "onnx")
    if (tokenizer, form) != ("wordpiece", "transformers")  # It holds only decoders.
]


@pytest.fixture(scope="module")
def trained(run, published, hub_cache, tmp_path_factory):
    """Gives the name of a study, whose base is a decoder unless its tokenizer is BERT's."""
    folder, done = tmp_path_factory.mktemp("trained"), set()
    write_named_files(folder, "text.txt")

    def study(tokenizer, vocabulary):
        if (name := f"{tokenizer}-{vocabulary}") in done:
            return name
        if tokenizer == "unigram" and not (folder / "unigram").exists():
            decoder = decoder_with_tokenizer(published("xlm-roberta"), folder / "unigram")
            add_to_hub_cache(hub_cache, TOKENIZERS[tokenizer], decoder)
        flags = f"--base {TOKENIZERS[tokenizer]} --vocabulary {vocabulary} --study {name}"
        flags += " --target transformers" * (tokenizer != "wordpiece")
        places = f"--data {folder}/text.txt --out {folder}/{name}"
        run(Block(name, "sh", f"cas train {flags} {places} --budget 1h"))
        done.add(name)
        return name

    return study


def decoder_with_tokenizer(source, folder):
    """A Llama with XLM-R's SentencePiece tokenizer, which like Llama's opens a text with `<s>`."""
    from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": tiny.WIDTH, "intermediate_size": 48, "num_attention_heads": 4}
    shape |= {"num_hidden_layers": 1, "max_position_embeddings": 96, "tie_word_embeddings": True}
    size = AutoConfig.from_pretrained(source).vocab_size
    config = LlamaConfig(
        vocab_size=size, bos_token_id=0, eos_token_id=2, initializer_range=0.1, **shape
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    shutil.copy(source / "tokenizer.json", folder)
    return folder


@pytest.mark.parametrize(("tokenizer", "vocabulary", "form"), CASES)
@pytest.mark.quick_for("byte_bpe-whole-transformers", "wordpiece-corpus-cas")
def test_a_cards_examples_run(run, trained, tmp_path, monkeypatch, tokenizer, vocabulary, form):
    study = trained(tokenizer, vocabulary)
    monkeypatch.chdir(tmp_path)
    run(Block("export", "sh", f"cas export {study} THIS_FOLDER --format {form}"))
    *commands, example = blocks_of(tmp_path / "THIS_FOLDER" / "README.md")
    assert example.language == "python" and SENTENCE in example.code
    again = example.code.replace(SENTENCE, SPECIAL)
    printed = run(example._replace(code=example.code + again)).split()
    expected = [each["logprob"] for each in cas.load(study).score([SENTENCE, SPECIAL])]
    assert list(map(float, printed)) == pytest.approx(expected, abs=5e-3)
    if form == "cas" and tokenizer != "unigram":  # The other cards' commands are among these.
        write_named_files(tmp_path, "lines.txt")
        for block in commands:
            run(block._replace(code=block.code.replace("FILE", "lines.txt")))
        assert (tmp_path / "DIR" / "README.md").is_file()
