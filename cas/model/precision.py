"""Quantising a trained model's matrices, for faster scoring and smaller exports."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cas.model.heads import Vocabulary
from cas.model.matrix import Matrix
from cas.model.model import LanguageModel
from cas_spaces.coordinates.precision import Precision

_CALIBRATION_TEXTS, _CALIBRATION_TOKENS = 8, 48


def _matrices(model: LanguageModel) -> Iterator[tuple[str, nn.Parameter, bool]]:
    """Those that are only multiplied or looked up, and whether each is a token table."""
    for prefix, module in model.named_modules():
        if prefix.startswith("vocabulary") and model.is_whole:
            continue
        is_linear = type(module) is nn.Linear
        tables = ("input", "output", "rows") if isinstance(module, Vocabulary) else ("table",)
        for name, weight in module.named_parameters(recurse=False):
            if name == "weight" if is_linear else name in tables:
                yield f"{prefix}.{name}", weight, not is_linear


class _Listener(TorchFunctionMode):
    """Keeps the first rows that each weight multiplies, by the weight's identity."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and args[0].numel():
            self.seen.setdefault(id(args[1]), args[0].flatten(0, -2).float())
        return function(*args, **kwargs or {})


def synthetic_ids(model: LanguageModel, texts: int, length: int) -> Tensor:
    """Each after an end mark, and drawn by Zipf's law: a tokenizer's common pieces come first."""
    known = torch.arange(model.spec.vocabulary_size) if model.kept is None else model.kept.cpu()
    chances = 1 / (10 + torch.arange(len(known), dtype=torch.float64))
    generator = torch.Generator().manual_seed(0)
    ids = known[torch.multinomial(chances, texts * length, True, generator=generator)]
    ids[::length] = model.spec.conventions.end_id
    return ids.view(texts, length).to(model.device)


@torch.no_grad()
def set_precision(model: LanguageModel, precision: Precision | None = None) -> None:
    """In place, for a model that is only scored from here on. By default, to its architecture's.

    It needs no text, so the same weights are always quantised in the same way.
    """
    precision = precision or model.spec.architecture.precision
    if precision != model.precision:  # First back to float32, which may be all that is asked.
        quantised = {name: each for name, each in model.named_modules() if type(each) is Matrix}
        install(model, {name: nn.Parameter(each[:], False) for name, each in quantised.items()})
    if precision != model.precision:
        ids = synthetic_ids(model, _CALIBRATION_TEXTS, min(_CALIBRATION_TOKENS, model.spec.window))
        with _Listener() as body:
            features = model.eval()(ids)[0].flatten(0, 1)
        with _Listener() as head:  # One row shows which tables multiply the features.
            model.softmax.log_probs(features[:1])
        tables = (key for key, row in head.seen.items() if row.shape[1] == features.shape[1])
        seen = body.seen | dict.fromkeys(tables, features)
        found = _matrices(model)
        install(model, {n: Matrix.of(w, seen.get(id(w)), precision, t) for n, w, t in found})
    architecture = replace(model.spec.architecture, precision=precision)
    model.spec = replace(model.spec, architecture=architecture)


def mimic_precision(model: LanguageModel) -> None:
    """Give it the size and the speed that its architecture's would, and meaningless scores."""
    if (precision := model.spec.architecture.precision) != "float32":
        install(model, {n: Matrix.stand_in(w, precision, t) for n, w, t in _matrices(model)})


def install(model: LanguageModel, weights: Mapping[str, Matrix | nn.Parameter]) -> None:
    for name, weight in weights.items():
        path, _, own = name.rpartition(".")
        delattr(module := model.get_submodule(path), own)
        setattr(module, own, weight)
        model.precision = "float32"
        if isinstance(weight, Matrix):
            model.precision = "int8" if weight.values.dtype == torch.int8 else "bfloat16"
