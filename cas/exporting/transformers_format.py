"""The `transformers` format: a decoder as its family's own class loads it."""

import json
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from cas.data.tokens import Tokens
from cas.errors import InputError
from cas.exporting.tokenizer import transformers_tokenizer
from cas.model.backbones.generic import import_transformers, model_class, with_weights
from cas.model.backbones.interface import WIDTHS_KEY
from cas.model.evaluation import Sample
from cas.model.heads import Shortlist
from cas.model.model import LanguageModel, Loaded
from cas.model.softmax import row_slices
from cas_spaces.coordinates.precision import Precision
from cas_spaces.coordinates.pruning import Width
from cas_spaces.coordinates.target import beyond_transformers, check_decoder

_FITTING_WORDS_PER_WIDTH = 6
_RIDGE = 1e-9
_AUTO_TOKENIZER = (
    "For this family, transformers' `AutoTokenizer` leaves out the space before a text's first "
    "word, which the model expects. Use `PreTrainedTokenizerFast`, as the card does."
)


def check_fits(model: LanguageModel, precision: Precision) -> None:
    architecture = replace(model.spec.architecture, precision=precision)
    check_decoder(architecture.base, model.backbone.is_decoder)
    if widths := model.spec.config.get(WIDTHS_KEY):  # They may be those of the model's base.
        architecture = replace(architecture, widths=tuple(Width(*each) for each in widths))
    for part in beyond_transformers(architecture):
        way = (
            "give --precision float32"
            if part.startswith("int8")
            else "search again with --target transformers"
        )
        raise InputError(f"transformers has no place for {part}. Use --format onnx, or {way}.")


def needs_folding(model: LanguageModel) -> bool:
    """Whether its head is anything but a plain softmax of the family's own kind."""
    head = model.head
    assert isinstance(head, Shortlist)
    has_stray_bias = not model.backbone.has_output_bias and bool(head.bias[:-1].any())
    return has_stray_bias or not head.is_whole


@torch.no_grad()
def plain_model(model: LanguageModel, text: Tokens | None, precision: Precision) -> LanguageModel:
    """The nearest that transformers can hold, with no blend. `text` is needed for folding."""
    head, every = model.head, torch.arange(model.spec.vocabulary_size)
    assert isinstance(head, Shortlist)
    inputs = (head if model.inputs is None else model.inputs).embed(every)
    outputs, bias = head.rows[head.classes], head.bias[head.classes]
    if needs_folding(model):
        assert text
        outputs, bias = _folded(model, head, text), torch.zeros_like(bias)
    tensors = model.backbone.state_dict(prefix="backbone.")
    tensors |= {"vocabulary.input": inputs, "vocabulary.bias": bias}
    if not (tied := model.backbone.tied and inputs.equal(outputs)):
        tensors["vocabulary.output"] = outputs
    config = model.spec.config | {"tie_word_embeddings": tied, "vocab_size": len(every)}
    cast = {name: each.to(getattr(torch, precision)).float() for name, each in tensors.items()}
    architecture = replace(model.spec.architecture, precision=precision)
    return LanguageModel(replace(model.spec, config=config, architecture=architecture), cast)


def _folded(model: LanguageModel, head: Shortlist, text: Tokens) -> Tensor:
    """One table, whose logits on `text` are nearest the head's.

    A bias becomes a direction in which the features hardly vary. The rare pieces keep the base's
    rows, all moved by one direction that stands for the share which the head gives them.
    """
    sample = Sample(text, _FITTING_WORDS_PER_WIDTH * head.rows.shape[1])
    features = torch.cat([run.features for run in sample.runs(model, None, None, features=True)])
    rare = (head.classes == len(head.kept)).nonzero()[:, 0]
    rows, bias = head.rows[head.classes], head.bias[head.classes]
    wanted = torch.ones(len(features), 2)
    if len(rare):
        rows[rare], bias[rare] = model.vocabulary.output_rows(rare)
        for part in row_slices(features, len(rare)):
            total = bias[rare].addmm(features[part], rows[rare].T).logsumexp(1)
            wanted[part, 1] = features[part] @ head.rows[-1] + head.bias[-1] - total
    gram = features.double().T @ features.double()
    gram.diagonal().add_(_RIDGE * gram.trace() / len(gram))
    one, shift = torch.linalg.solve(gram, features.double().T @ wanted.double()).float().T
    rows[rare] += shift
    return rows.addr_(bias, one)


def save_transformers(folder: Path, plain: Loaded) -> list[str]:
    """Of a `plain_model`. Returns any warnings."""
    spec, conventions = plain.model.spec, plain.lexicon.conventions
    tokenizer, first = transformers_tokenizer(plain.lexicon), conventions.first_id
    left_out = re.compile("_implementation|^(auto_map|_name_or_path|torch_dtype)$")
    config = {key: value for key, value in spec.config.items() if not left_out.search(key)}
    config |= {"bos_token_id": first, "eos_token_id": conventions.end_id}
    tensors = plain.model.state_dict()
    tensors.setdefault("vocabulary.output", tensors["vocabulary.input"])
    tensors = {name: t.contiguous() for name, t in plain.model.backbone.publish(tensors).items()}
    dtype = getattr(torch, spec.architecture.precision)
    model, found = with_weights(model_class(config), config, tensors, dtype)
    assert not any(found.values()), found
    model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # The library lets only their owner read them.
        file.chmod((folder / "config.json").stat().st_mode)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    end = tokenizer.id_to_token(conventions.end_id)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.id_to_token(first),
        "eos_token": end,
        "pad_token": end,
        "model_max_length": plain.model.backbone.max_window,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    # For a few families, such as Qwen2, `AutoTokenizer` builds its own from a part of the file.
    automatic = import_transformers().AutoTokenizer.from_pretrained(folder)
    return [] if automatic("a").input_ids == tokenizer.encode("a").ids else [_AUTO_TOKENIZER]
