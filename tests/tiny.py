"""Tiny real models in their published layouts, and text with something to learn."""

import json
import random
import string
from functools import partial
from pathlib import Path

SUBJECTS = ["the cat", "a dog", "my card", "the bank", "her friend", "our team"]
VERBS = ["was", "is", "likes", "sees", "lost", "found"]
OBJECTS = ["declined", "the river", "a house", "working", "new money", "green apples"]
TAILS = ["", "today", "in the city", "again", "at night", "after lunch"]
WORDS = sorted({w for part in (SUBJECTS, VERBS, OBJECTS, TAILS) for w in " ".join(part).split()})
DEPTH, WIDTH = 3, 32
ORACLES = Path(__file__).parent / "oracles"


def sentences(count, seed=0):
    rng = random.Random(seed)
    parts = (SUBJECTS, VERBS, OBJECTS, TAILS, TAILS)
    return [" ".join(" ".join(map(rng.choice, parts)).split()) for _ in range(count)]


def write_corpus(folder, lines=2000):
    """A folder with train, valid and test files."""
    folder.mkdir(parents=True, exist_ok=True)
    distinct = list(dict.fromkeys(sentences(2 * lines)))[:lines]
    held = len(distinct) // 20
    parts = {"valid": distinct[:held], "test": distinct[held : 2 * held]}
    for split, text in (parts | {"train": distinct[2 * held :]}).items():
        (folder / f"{split}.txt").write_text("\n".join(text) + "\n")
    return folder


def wordpiece_tokenizer():
    from tokenizers import BertWordPieceTokenizer

    letters = [*string.ascii_lowercase, *string.digits]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters]
    pieces += [f"##{letter}" for letter in letters] + ["work", "##ing"]
    pieces += [word for word in WORDS if word != "working"]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    return BertWordPieceTokenizer(vocabulary, lowercase=True)


def byte_tokenizer(*special):
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    texts = [f" {text}" for text in sentences(200)]
    tokenizer.train_from_iterator(texts, 360, show_progress=False, special_tokens=list(special))
    return tokenizer


def write_llama_sentencepiece(folder, form):
    """A Llama with a tokenizer like Llama 2's: SentencePiece's BPE, which falls back to bytes.

    The `form` is its own "tokenizer.model", or the "tokenizer.json" that Llama 2 was published
    with, whose normalizer marks the spaces.
    """
    import sentencepiece
    import transformers
    from tokenizers import normalizers

    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences(300)),
            model_writer=file,
            model_type="bpe",
            vocab_size=380,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.pre_tokenizer = None
    _save(folder, "LlamaForCausalLM", tokenizer, bos_token_id=1, eos_token_id=2, **_SHAPE)
    (folder / ({"tokenizer.model", "tokenizer.json"} - {form}).pop()).unlink()


def _save(folder, model_class, tokenizer, **config):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model_class = getattr(transformers, model_class)
    torch.manual_seed(0)
    size = tokenizer.get_vocab_size()
    # Weights well away from zero make a leak or a misplaced tensor show in the scores.
    model = model_class(model_class.config_class(vocab_size=size, initializer_range=0.1, **config))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


_SHAPE = {
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 96,
}


def _bert(folder, **config):
    _save(folder, "BertForMaskedLM", wordpiece_tokenizer(), **_SHAPE, **config)


def _roberta(folder, model_class="RobertaForMaskedLM"):
    tokenizer = byte_tokenizer("<s>", "<pad>", "</s>", "<unk>", "<mask>")
    _save(folder, model_class, tokenizer, type_vocab_size=1, **_SHAPE)


def _distilbert(folder):
    shape = {"dim": WIDTH, "n_layers": DEPTH, "n_heads": 4, "hidden_dim": 48}
    _save(
        folder, "DistilBertForMaskedLM", wordpiece_tokenizer(), max_position_embeddings=96, **shape
    )


def _modernbert(folder):
    names = ("[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]")
    ids = {
        f"{k}_token_id": i for k, i in {"pad": 0, "cls": 1, "bos": 1, "sep": 2, "eos": 2}.items()
    }
    near = {"local_attention": 8, "global_attn_every_n_layers": 2}
    _save(folder, "ModernBertForMaskedLM", byte_tokenizer(*names), **_SHAPE, **ids, **near)


def _gpt2(folder, **config):
    shape = {"n_embd": WIDTH, "n_layer": DEPTH, "n_head": 4, "n_positions": 96}
    tokenizer = byte_tokenizer("<|endoftext|>")
    _save(folder, "GPT2LMHeadModel", tokenizer, bos_token_id=0, eos_token_id=0, **shape, **config)


def _decoder(model_class, **usual):
    def make(folder, **config):
        fixed = {
            "bos_token_id": 0,
            "eos_token_id": 0,
            "pad_token_id": None,
            "num_key_value_heads": 2,
        }
        _save(folder, model_class, byte_tokenizer("</s>"), **_SHAPE | fixed | usual | config)

    return make


def _xlnet(folder, **config):
    shape = {"d_model": WIDTH, "n_layer": DEPTH, "n_head": 4, "d_inner": 48, "mem_len": 12}
    _save(folder, "XLNetLMHeadModel", byte_tokenizer("<unk>", "<s>", "</s>"), **shape, **config)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config if k not in drop}))


def copy_oracle(oracle, folder):
    """An oracle's model, with a word list in Transformer-XL's published form."""
    import torch

    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes((ORACLES / oracle / name).read_bytes())
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    words = ["<eos>", "<unk>", *WORDS, *(f"w{index}" for index in range(size))][:size]
    torch.save({"idx2sym": words}, folder / "vocab.bin")


OWN = {
    "bert": _bert,
    "roberta": _roberta,
    "xlm-roberta": partial(_roberta, model_class="XLMRobertaForMaskedLM"),
    "distilbert": _distilbert,
    "modernbert": _modernbert,
    "gpt2": _gpt2,
    "llama": _decoder("LlamaForCausalLM", tie_word_embeddings=True),
    "mistral": _decoder("MistralForCausalLM"),
    "qwen2": _decoder("Qwen2ForCausalLM"),
    "qwen3": _decoder("Qwen3ForCausalLM", head_dim=12),
    "transfo-xl": partial(copy_oracle, "transfo-xl-wt103-like"),
    "xlnet": _xlnet,
}
GENERIC = {
    "gpt_neox": _decoder("GPTNeoXForCausalLM"),
    "gemma2": _decoder(
        "Gemma2ForCausalLM", head_dim=8, sliding_window=5, final_logit_softcapping=3.0
    ),
    "gemma3_text": _decoder("Gemma3ForCausalLM", head_dim=8, sliding_window=5),
    "phi": _decoder("PhiForCausalLM"),
    "opt": _decoder("OPTForCausalLM", ffn_dim=48, word_embed_proj_dim=24, init_std=0.1),
    "bloom": _decoder("BloomForCausalLM"),
    "falcon": _decoder("FalconForCausalLM"),
    "cohere": _decoder("CohereForCausalLM", logit_scale=0.5),
    "granite": _decoder("GraniteForCausalLM", embedding_multiplier=3.0, logits_scaling=2.0),
    "mixtral": _decoder("MixtralForCausalLM", num_local_experts=3),
}
"""Types that run on transformers' own code, chosen for how they differ."""
MAKERS = OWN | GENERIC
SAMPLED = [
    "bert",
    "roberta",
    "modernbert",
    "gpt2",
    "llama",
    "qwen3",
    "transfo-xl",
    "xlnet",
    "gemma2",
]
"""For tests of what lies above the backbone."""
