"""The tools that `jobs` sets CAS beside. Each imports only what it needs, as its user would.

A job is a method, which takes the same plain values in every tool and in every interface of CAS.
"""

import json
import sys
import tempfile
from functools import cache
from itertools import islice
from pathlib import Path

OFFERS, WEIGHT = 5, 0.3


class Scorer:
    """Rescoring and filtering, for any tool that can `score`."""

    def rescore(self, lists):
        scores = iter(self.score([hyp["text"] for each in lists for hyp in each["hyps"]]))
        return [max(e["hyps"], key=lambda h: h["score"] + WEIGHT * next(scores)) for e in lists]

    def filter(self, texts):
        pairs = zip(self.score(texts), texts, strict=True)
        ranked = sorted(pairs, key=lambda pair: -pair[0] / (len(pair[1].split()) + 1))
        return ranked[: len(ranked) // 2]


def in_batches(rows, tokens, score):
    """`score` for each of the `rows` of ids, in batches of like lengths that are padded with 0."""
    order, scores = sorted(range(len(rows)), key=lambda index: -len(rows[index])), {}
    while order:
        width = len(rows[order[0]])
        batch, order = order[: (count := max(1, tokens // width))], order[count:]
        picked = score([rows[index] + [0] * (width - len(rows[index])) for index in batch])
        for index, own in zip(batch, picked.tolist(), strict=True):
            scores[index] = sum(own[: len(rows[index]) - 1])
    return [scores[index] for index in range(len(rows))]


class CTranslate2(Scorer):
    """In int8. `converted` is what `export` wrote."""

    def __init__(self, folder, converted, batch_tokens):
        import ctranslate2
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.model = ctranslate2.Generator(converted, compute_type="int8", intra_threads=1)
        self.end = json.loads(Path(converted, "config.json").read_text())["eos_token"]
        self.batch_tokens = batch_tokens

    def _pieces(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).tokens

    def score(self, texts):
        rows = [[self.end, *self._pieces(text), self.end] for text in texts]
        found = self.model.score_batch(rows, max_batch_size=self.batch_tokens, batch_type="tokens")
        return [sum(each.log_probs) for each in found]

    def complete(self, context, typed):
        """A beam search of two tokens. The context's keys and values are kept between calls."""
        return self.model.generate_batch(
            [self._pieces(typed)],
            static_prompt=[self.end, *self._pieces(context)],
            beam_size=OFFERS,
            num_hypotheses=OFFERS,
            max_length=2,
            include_prompt_in_result=False,
        )

    def generate(self, text, tokens):
        lengths = {"min_length": tokens, "max_length": tokens, "include_prompt_in_result": False}
        return self.model.generate_batch([[self.end, *self._pieces(text)]], **lengths)


def causal_model(folder, dtype="float32"):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = json.loads(Path(folder, "config.json").read_text())
    if config.get("model_type", "bert") == "bert":
        return transformers.BertLMHeadModel.from_pretrained(folder, is_decoder=True, dtype=dtype)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@cache
def _tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def _ids(folder, text):
    """Between two end marks."""
    tokenizer = _tokenizer(folder)
    end = tokenizer.eos_token_id if tokenizer.eos_token else tokenizer.sep_token_id
    return [end, *tokenizer.encode(text, add_special_tokens=False), end]


class Transformers(Scorer):
    """For a BERT, which CTranslate2 cannot run left to right. int8 is PyTorch's dynamic kind."""

    def __init__(self, folder, precision):
        import torch

        self.folder = folder
        self.model = causal_model(folder, "float32" if precision == "int8" else precision)
        if precision == "int8":
            self.model = torch.ao.quantization.quantize_dynamic(self.model, {torch.nn.Linear})
        self.model.requires_grad_(False)

    def _tensor(self, rows):
        import torch

        return torch.tensor(rows)

    def score(self, texts):
        def picked(rows):
            ids = self._tensor(rows)
            log_probs = self.model(ids[:, :-1], use_cache=False).logits.log_softmax(-1)
            return log_probs.gather(2, ids[:, 1:, None])[..., 0]

        return in_batches([_ids(self.folder, text) for text in texts], 256, picked)

    def _write(self, text, **options):
        return self.model.generate(self._tensor([_ids(self.folder, text)[:-1]]), **options)

    def complete(self, context, typed):
        beams = {"num_beams": OFFERS, "num_return_sequences": OFFERS}
        return self._write(context + typed, max_new_tokens=2, **beams)

    def generate(self, text, tokens):
        return self._write(text, min_new_tokens=tokens, max_new_tokens=tokens)


class Maker:
    """Training with transformers, and exporting with each tool's own converter."""

    def __init__(self, folder, is_decoder):
        self.folder, self.is_decoder = folder, is_decoder

    def train(self, data, steps, tokens):
        """On as many `tokens` as CAS took. It then scores the held-out splits, and saves."""
        import torch

        from benchmarks import stock
        from cas.model.devices import training_precision

        model, splits = causal_model(self.folder), {}
        for split in ("train", "valid", "test"):
            lines = Path(data, f"{split}.txt").read_text().splitlines()
            splits[split] = [id_ for line in lines for id_ in _ids(self.folder, line)[1:]]
        batches = stock.batches([torch.tensor(splits.pop("train"))], batch_tokens=tokens // steps)
        optimiser, precision = stock.make_optimiser(model, 1e-4), training_precision(model.device)
        for batch in islice(batches, steps):
            stock.step(model, optimiser, batch, precision)
        with torch.no_grad():
            for ids in splits.values():
                for batch in torch.tensor(ids).unfold(0, stock.WINDOW + 1, stock.WINDOW).split(8):
                    stock.loss_of(model.eval(), batch)
        with tempfile.TemporaryDirectory() as out:
            model.save_pretrained(out)

    def export(self, data, out=None):
        """To int8. Unlike CAS, neither tool measures on `data` what that has changed."""
        import torch

        with tempfile.TemporaryDirectory() as scratch:
            if self.is_decoder:
                from ctranslate2.converters import TransformersConverter

                converter = TransformersConverter(self.folder)
                return converter.convert(out or scratch, quantization="int8", force=True)
            weights = Transformers(self.folder, "int8").model.state_dict()
            return torch.save(weights, f"{scratch}/model.pt")


class OnnxMaker:
    """PyTorch's exporter on transformers' model, and then ONNX Runtime's quantiser."""

    def __init__(self, folder):
        self.folder = folder

    def export(self, data):
        import torch
        from onnxruntime.quantization import quantize_dynamic

        model, any_size = causal_model(self.folder), torch.export.Dim.DYNAMIC
        model.config.use_cache = False
        example, shapes = (torch.ones(2, 5, dtype=torch.long),), ({0: any_size, 1: any_size},)
        graph = torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False).model_proto
        del graph.graph.value_info[:]  # The quantiser infers the shapes anew, and these conflict.
        with tempfile.TemporaryDirectory() as out:
            quantize_dynamic(graph, f"{out}/model.onnx")


def as_script():
    """One job in a process of its own, to set beside a command of CAS."""
    (kind, *arguments), job, given = json.load(sys.stdin)
    if kind == "CTranslate2":  # It would import both, for its converters, if they are installed.
        sys.modules["torch"] = sys.modules["transformers"] = None
    getattr(globals()[kind](*arguments), job)(**given)
