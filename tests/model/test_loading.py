"""Folders in the layouts that models are published in, whole and damaged."""

import io
import json
import os
import pickle
import shutil
from collections import Counter, OrderedDict
from copy import deepcopy

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from cas.errors import InputError
from cas.model.backbones import FAMILIES
from cas.model.checkpoint import read_checkpoint
from cas.model.tensor_files import write_tensors
from cas.pretrained.base import Base
from cas.pretrained.hub import locate
from cas.pretrained.weights import base_traits, load_weights
from tests import tiny
from tests.model.models import assert_close, lexicon_of, pin, predictions, train, tunable, untuned

WORDS = ["my", "card", "was", "working"]


@pytest.fixture
def copy_of(tiny_base, tmp_path):
    return lambda family: shutil.copytree(tiny_base(family), tmp_path / family)


def take_weights(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def edit_weights(folder, edit):
    save_file(edit(take_weights(folder)), folder / "model.safetensors")


def without(tensors, *starts):
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(starts)}
    assert len(kept) < len(tensors)
    return kept


def assert_same_model(folder, base):
    readout = base_traits(base).readouts[-1]
    ours, plain = (predictions(untuned(each, readout=readout)) for each in (pin(folder), base))
    assert_close(ours, plain, 1e-6)


def assert_refused(folder, message):
    with pytest.raises(InputError, match=message):
        load_weights(pin(folder))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"transfo-xl"}))
def test_a_bin_file_with_tied_keys_present(copy_of, pinned, family):
    folder = copy_of(family)
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    state = getattr(transformers, name).from_pretrained(folder).state_dict()
    assert state.keys() >= take_weights(folder).keys()
    torch.save(state, folder / "pytorch_model.bin")
    assert_same_model(folder, pinned(family))


@pytest.mark.parametrize("tied_keys", ["present", "absent"])
def test_transfo_xl_in_the_older_torch_format(copy_of, pinned, tied_keys):
    folder = copy_of("transfo-xl")
    tensors = take_weights(folder)
    if tied_keys == "absent":
        tables = (f"crit.out_layers.{index}.weight" for index in range(4))
        tensors = without(tensors, *tables, *(f"crit.out_projs.{index}" for index in (1, 2, 3)))
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_same_model(folder, pinned("transfo-xl"))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_sharded_weights(copy_of, pinned, name):
    folder = copy_of("llama")
    tensors, save = take_weights(folder), torch.save if name.endswith("bin") else save_file
    places = {key: name.replace(".", f"-{index % 3}.") for index, key in enumerate(tensors)}
    for shard in set(places.values()):
        save({key: tensors[key] for key in tensors if places[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_model(folder, pinned("llama"))
    (folder / shard).unlink()
    assert_refused(folder, "shards")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_weights_in_half_precision_are_widened_but_for_an_adapter(copy_of, pinned, family):
    folder = copy_of(family)
    edit_weights(folder, lambda tensors: {name: t.bfloat16() for name, t in tensors.items()})
    base = pin(folder)
    assert_close(predictions(untuned(base)), predictions(untuned(pinned(family))), 0.05)
    assert {each.dtype for each in untuned(base).parameters()} == {torch.float32}
    narrow = tunable(base, adapter=4)
    wide = deepcopy(narrow).float()
    assert torch.bfloat16 in {each.dtype for each in narrow.parameters()}
    assert_close(predictions(train(narrow)), predictions(train(wide)), 1e-5)


def test_the_original_berts_key_names(copy_of, pinned):
    def older(tensors):
        names = {n: n.replace("Norm.weight", "Norm.gamma") for n in tensors}
        renamed = {names[n].replace("Norm.bias", "Norm.beta"): t for n, t in tensors.items()}
        others = ("bert.pooler.dense.weight", "cls.seq_relationship.bias")
        positions = {"bert.embeddings.position_ids": torch.arange(96)[None]}
        return renamed | positions | {name: torch.zeros(2) for name in others}

    edit_weights(folder := copy_of("bert"), older)
    assert_same_model(folder, pinned("bert"))


def test_the_original_gpt2s_key_names(copy_of, pinned):
    def older(tensors):
        masks = {f"h.{block}.attn.bias": torch.ones(1, 1, 96, 96).tril() for block in range(3)}
        return {name.removeprefix("transformer."): t for name, t in tensors.items()} | masks

    edit_weights(folder := copy_of("gpt2"), older)
    assert_same_model(folder, pinned("gpt2"))


def test_a_bert_without_its_head_warns_and_trains(copy_of, caplog):
    folder = copy_of("bert")
    transformers.BertModel.from_pretrained(folder).save_pretrained(folder)
    model = train(tunable(pin(folder)))
    assert "without its language-model head" in caplog.text
    assert_close(predictions(model).logsumexp(-1), torch.zeros(2, 8))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick_for("bert", "gpt2", "llama", "xlnet")
def test_any_missing_or_misshapen_weight_is_an_error(copy_of, family):
    base = pin(copy_of(family))
    base.manifest.checksums.clear()  # As if the base had been published like this.
    file = base.folder / "weights-0.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    # Tied copies, constants, and XLNet's terms for a second segment are not needed.
    spare = ("out_layers.1.weight", "emb_layers", "_projs.1", "inv_freq", "seg_embed", "r_s_bias")
    needed = [n for n in tensors if not any(part in n for part in (".0.", ".2", ".3", *spare))]
    for name in needed:
        for changed in (without(tensors, name), tensors | {name: tensors[name][..., :-1]}):
            write_tensors(file, changed)
            with pytest.raises(InputError, match=r"do not match its config\.json"):
                load_weights(base)
    assert len(needed) > 10


@pytest.mark.parametrize("family", FAMILIES)
def test_an_extra_block_is_an_error(copy_of, family):
    def deeper(tensors):
        return tensors | {n.replace(".2.", ".7."): t.clone() for n, t in tensors.items()}

    edit_weights(folder := copy_of(family), deeper)
    assert_refused(folder, r"unexpected weight .*\.7\.")


@pytest.mark.parametrize("family", ["transfo-xl", "xlnet"])
def test_a_stray_weight_is_an_error(copy_of, family):
    edit_weights(folder := copy_of(family), lambda tensors: tensors | {"odd": torch.zeros(1)})
    assert_refused(folder, "unexpected weight odd")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "vocab.bin"])
def test_a_pickle_that_asks_for_code_is_refused_and_not_run(copy_of, tmp_path, name):
    folder = copy_of("transfo-xl")
    torch.save(take_weights(folder), folder / "pytorch_model.bin")
    torch.save({"idx2sym": MakesFolder(tmp_path / "ran")}, folder / name)
    assert_refused(folder, "holds code as well as data")
    assert not (tmp_path / "ran").exists()


def test_a_pickled_vocabulary_is_never_opened(copy_of, tmp_path):
    folder = copy_of("transfo-xl")
    (folder / "vocab.bin").unlink()
    (folder / "vocab.pkl").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    assert_refused(folder, "no tokenizer files")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("kept_share", [0, 0.001, 0.5])
def test_a_file_cut_short_is_refused(copy_of, name, kept_share):
    folder = copy_of("gpt2")
    if name.endswith("bin"):
        torch.save(take_weights(folder), folder / name)
    os.truncate(folder / name, int(kept_share * (folder / name).stat().st_size))
    assert_refused(folder, "damaged")


@pytest.mark.parametrize("form", ["vocab.bin", "vocab.json"])
def test_transfo_xls_word_list(copy_of, form):
    folder = copy_of("transfo-xl")
    words = torch.load(folder / "vocab.bin")["idx2sym"]
    ids = OrderedDict((word, index) for index, word in enumerate(words))
    (folder / "vocab.bin").unlink()
    if form == "vocab.json":
        (folder / form).write_text(json.dumps(ids, sort_keys=True))
    else:
        saved = {"counter": Counter(words), "idx2sym": words, "sym2idx": ids, "special": ["<eos>"]}
        torch.save(saved, folder / form, _use_new_zipfile_serialization=False)
    lexicon = lexicon_of(pin(folder))
    assert lexicon.spell(WORDS).ids == [ids[word] for word in WORDS]
    assert lexicon.spell(["Card"]).spellings == [((ids["<unk>"],), 5)]
    assert lexicon.conventions.end_id == ids["<eos>"]


def test_a_bare_vocab_txt(copy_of, pinned):
    folder = copy_of("bert")
    (folder / "tokenizer.json").unlink()
    tiny.wordpiece_tokenizer().save_model(str(folder))
    words = [*WORDS, "Café,", "[SEP]"]
    assert lexicon_of(pin(folder)).spell(words).ids == lexicon_of(pinned("bert")).spell(words).ids
    assert_same_model(folder, pinned("bert"))


@pytest.mark.parametrize("says", [None, False])
def test_a_cased_bert_keeps_its_case(copy_of, says):
    folder = copy_of("bert")
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"card"', '"Card"'))
    if says is None:
        Tokenizer.from_file(str(file)).model.save(str(folder))
        file.unlink()
    else:
        (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    lexicon = lexicon_of(pin(folder))
    assert lexicon.spell(["Card"]).ids == [lexicon.tokenizer.token_to_id("Card")]
    assert "case" not in lexicon.losses


def test_a_bert_whose_config_names_no_type(copy_of, pinned):
    tiny.edit_config(folder := copy_of("bert"), drop=["model_type", "architectures"])
    (folder / "tokenizer.json").unlink()
    tiny.wordpiece_tokenizer().save_model(str(folder))
    assert_same_model(folder, pinned("bert"))


def test_the_oddities_of_published_decoders(copy_of, pinned):
    """Gemma 3's spare token, Phi's unnamed end, GPT-Neo's stored masks, and a kernel to fetch."""
    folder = copy_of("phi")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    tiny.edit_config(folder, eos_token_id=None, attn_implementation="owner/kernel")
    mask = {"model.layers.0.attention.bias": torch.ones(1, 1, 400, 400, dtype=torch.bool)}
    edit_weights(folder, lambda tensors: tensors | mask)
    assert_same_model(folder, pinned("phi"))
    assert pin(folder).manifest.conventions == pinned("phi").manifest.conventions


def test_weights_of_eight_bits_are_refused(copy_of):
    folder = copy_of("llama")
    edit_weights(folder, lambda all_: {n: t.to(torch.float8_e4m3fn) for n, t in all_.items()})
    assert_refused(folder, "quantised")


def test_a_repositorys_own_code_is_not_run(copy_of, pinned, tmp_path):
    folder = copy_of("phi")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_config(folder, auto_map={"AutoModelForCausalLM": "own.A", "AutoConfig": "own.B"})
    assert_same_model(folder, pinned("phi"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("word", "parts"),
    [
        ("cat,", "cat ,"),
        ("cat's", "cat 's"),
        ("a-dog", "a @-@ dog"),
        ("U.S.", "U.S."),
        ("1,5", "1 @,@ 5"),
    ],
)
def test_transfo_xl_takes_punctuation_apart_as_its_corpus_does(copy_of, word, parts):
    folder = copy_of("transfo-xl")
    words = torch.load(folder / "vocab.bin")["idx2sym"]
    words[-7:] = ",", "'s", "@-@", "@,@", "U.S.", "1", "5"
    torch.save({"idx2sym": words}, folder / "vocab.bin")
    assert lexicon_of(pin(folder)).spell([word]).ids == [*map(words.index, parts.split())]


def test_a_bare_vocab_json_with_merges(copy_of, pinned):
    folder = copy_of("gpt2")
    (folder / "tokenizer.json").unlink()
    tiny.byte_tokenizer("<|endoftext|>").save_model(str(folder))
    assert lexicon_of(pin(folder)).spell(WORDS).ids == lexicon_of(pinned("gpt2")).spell(WORDS).ids
    (folder / "merges.txt").unlink()
    assert_refused(folder, r"merges\.txt")


def test_a_bare_spiece_model(copy_of):
    folder, written = copy_of("xlnet"), io.BytesIO()
    (folder / "tokenizer.json").unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.sentences(300)),
        model_writer=written,
        vocab_size=60,
        control_symbols=["<cls>", "<sep>", "<pad>", "<mask>", "<eod>"],
        user_defined_symbols=["<eop>"],
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(written.getvalue())
    tiny.edit_config(folder, vocab_size=60)
    edit_weights(folder, lambda all_: {n: t[:60] if len(t) > 60 else t for n, t in all_.items()})
    base, pieces = pin(folder), sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    lexicon = lexicon_of(base)
    assert lexicon.spell(WORDS).ids == pieces.encode(" ".join(WORDS))
    assert (lexicon.conventions.end_id, lexicon.conventions.unknown_id) == (2, 0)
    assert lexicon.spell(["猫"]).unspelled_bytes == 4
    assert predictions(untuned(base)).shape[-1] == 60


def test_a_missing_or_foreign_tokenizer(copy_of, tiny_base):
    folder = copy_of("bert")
    shutil.copy(tiny_base("gpt2") / "tokenizer.json", folder)
    assert_refused(folder, r"has 360 entries, but the model has \d+")
    own = (tiny_base("bert") / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(own.replace("[MASK]", "[BLANK]"))
    assert_refused(folder, r"lacks \[MASK\]")
    (folder / "tokenizer.json").write_text(own[:100])
    assert_refused(folder, "Cannot read the tokenizer")
    (folder / "tokenizer.json").unlink()
    assert_refused(folder, "no tokenizer files")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {"model_type": "t5"}, "type 't5': it is an encoder with a decoder"),
        ("bert", {"model_type": "electra"}, "no causal reading.*modernbert"),
        ("bert", {"model_type": "vit"}, "not a left-to-right"),
        ("llama", {"model_type": "mamba"}, "state-space"),
        ("llama", {"model_type": "rwkv"}, "cache of keys"),
        ("llama", {"model_type": "gemma3", "text_config": {}}, "more than text"),
        ("llama", {"model_type": "mine", "auto_map": {"AutoModel": "a.B"}}, "never runs"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("phi", {"intermediate_size": 40}, "do not match"),
        ("phi", {"num_hidden_layers": 4}, "lacks the weight"),
        ("phi", {"num_hidden_layers": 2}, "unexpected weight"),
        ("phi", {"logit_scale": 3.0}, "does not get transformers' scores"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"num_attention_heads": 0}, "num_attention_heads"),
        ("bert", {"hidden_size": 64}, "do not match"),
        ("distilbert", {"n_layers": 1000}, "n_layers cannot be 1000"),
        ("llama", {"rope_parameters": {"rope_type": "odd"}}, "rope_type"),
        ("transfo-xl", {"pre_lnorm": True}, "pre_lnorm"),
        ("xlnet", {"attn_type": "uni"}, "attn_type"),
    ],
)
def test_a_configuration_that_cannot_be_run(copy_of, family, changes, message):
    tiny.edit_config(folder := copy_of(family), **changes)
    assert_refused(folder, message)


def test_a_folder_that_is_no_model(tmp_path):
    assert_refused(tmp_path, r"config\.json")
    with pytest.raises(InputError, match="not a folder"):
        locate(str(tmp_path / "missing"))


def test_a_mistyped_alias_gets_a_hint():
    with pytest.raises(InputError, match="Did you mean bert-tiny"):
        locate("bert-tinny")


def test_a_pinned_base_outlives_changes_to_its_source(copy_of, pinned):
    folder = copy_of("gpt2")
    base = pin(folder)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4000, os.SEEK_END)
        file.write(bytes(4000))
    assert predictions(untuned(base)).equal(predictions(untuned(pinned("gpt2"))))
    assert not predictions(untuned(pin(folder))).equal(predictions(untuned(base)))


def test_a_damaged_pin_is_made_again(copy_of, pinned):
    folder = copy_of("gpt2")
    os.truncate(pin(folder).folder / "weights-0.safetensors", 100)
    assert_same_model(folder, pinned("gpt2"))


def test_newer_formats_are_refused_by_name(tmp_path):
    (tmp_path / "base.json").write_text('{"format": 99}')
    write_tensors(tmp_path / "trial", {"weights/kept": torch.arange(2)}, {"format": 99})
    for read in (
        lambda: Base("base", tmp_path).manifest,
        lambda: read_checkpoint(tmp_path / "trial"),
    ):
        with pytest.raises(InputError, match=r"format 99.*Upgrade CAS"):
            read()
