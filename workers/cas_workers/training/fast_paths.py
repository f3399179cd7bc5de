"""A GPU's fast paths, which serve a shape of step only once they have matched a plain step."""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from cas.model.devices import first_line
from cas.model.model import LanguageModel
from cas_workers.training.graphs import Graphs
from cas_workers.training.step import Outcome, Step, add_gradients

RNNS, COMPILED, GRAPHS = "RNNs in bfloat16", "compiled blocks", "CUDA graphs"
FATAL: set[str] = set()
"""Paths after whose failure a plain step failed too. The workers that follow are told of them."""
_CHECKED_USES, _MOST_SHAPES = (2, 50), 64
"""A graph is recorded from the first use. By the 50th, a new RNN's cell has a gradient."""
_TOLERANCE, _SMALL_SHARE = 0.25, 0.05
"""Of each tensor's norm, or for a small gradient of this share of them all. By this measure,
bfloat16 is 3% from float32 for distilgpt2, 6% for bert-base and 12% for SmolLM2-135M."""
_BFLOAT16_CUDNN = 91300
"""The first version whose RNNs take that type."""


def wanted_paths(model: LanguageModel, precision: torch.dtype, compiled: bool) -> list[str]:
    """Each shape of block is compiled apart, which would take minutes for a pruned model."""
    gpu, blocks = model.device.type == "cuda", model.backbone.blocks
    is_new = gpu and (torch.backends.cudnn.version() or 0) >= _BFLOAT16_CUDNN
    kinds = {tuple(each.shape for each in block.parameters()) for block in blocks}
    casts = is_new and precision == torch.bfloat16 and bool(model.rnns)
    return [RNNS] * casts + [COMPILED] * (compiled and len(kinds) <= 2) + [GRAPHS] * gpu


class FastPaths:
    """Calls `add_gradients` by the `paths` that are left."""

    def __init__(self, model: LanguageModel, precision: torch.dtype, compiled: bool) -> None:
        self._model, self._precision = model, precision
        gpus = [model.device] if model.device.type == "cuda" else []
        self._same_draws = partial(torch.random.fork_rng, gpus)
        self._use([path for path in wanted_paths(model, precision, compiled) if path not in FATAL])

    def _use(self, paths: list[str]) -> None:
        self.paths, self._graphs = paths, Graphs(list(self._model.parameters()))
        self._uses, self._firsts = Counter[Hashable](), dict[Hashable, Step]()
        self.checked: set[Hashable] = set()

    def drop(self, path: str, error: Exception) -> None:
        """The others are checked anew, since the graphs may hold its kernels."""
        note = "Training goes on more slowly, without %s: %.200s"
        logging.getLogger("cas").warning(note, path, first_line(error))
        self._use([each for each in self.paths if each != path])

    def __call__(self, step: Step, is_first: bool) -> Outcome:
        """Only the first part of a batch starts from no gradients, as a check and a graph must."""
        shape = step.shape
        if is_first and self.paths and (shape in self._uses or len(self._uses) < _MOST_SHAPES):
            self._uses[shape] += 1
            self._firsts.setdefault(shape, step)
            if self._uses[shape] in _CHECKED_USES and (failed := self._check(step)):
                FATAL.add(failed)
                self._tried(step, ())
                FATAL.remove(failed)
        paths = self.paths if shape in self.checked else ()
        return self._run(step, [path for path in paths if is_first or path != GRAPHS])

    def _run(self, step: Step, paths: Sequence[str]) -> Outcome:
        if GRAPHS in paths:
            return self._graphs.replay(step)
        for rnn in self._model.rnns.values():
            rnn.casts_itself = RNNS in paths  # type: ignore[assignment]
        return add_gradients(self._model, self._precision, step, COMPILED in paths)

    def _tried(self, step: Step, paths: Sequence[str]) -> dict[str, Tensor]:
        """All that a step gives. It leaves no gradient, and the same random numbers to come."""
        try:
            with self._same_draws():
                nats, state = self._run(step, paths)
            named = self._model.named_parameters()
            gradients = {f"gradient of {n}": p.grad for n, p in named if p.grad is not None}
            return {"loss": nats} | state | gradients
        finally:
            self._model.zero_grad()

    def _check(self, step: Step) -> str | None:
        """Add one path at a time. Returns the first that fails, which has been dropped."""
        plain = self._tried(step, ())
        if not torch.nn.utils.get_total_norm(plain.values()).isfinite():
            self._uses[step.shape] -= 1  # The loss scale of float16 is still too high.
            return None
        for count, path in enumerate(self.paths):
            try:
                if path == GRAPHS and step.shape not in self.checked:
                    work = partial(self._run, paths=self.paths[:count])
                    with self._same_draws():
                        self._graphs.record(self._firsts[step.shape], work)
                _compare(self._tried(step, self.paths[: count + 1]), plain)
            except Exception as error:
                self._model.zero_grad()
                self.drop(path, error)
                return path
        self.checked.add(step.shape)
        return None


def _compare(fast: dict[str, Tensor], plain: dict[str, Tensor]) -> None:
    gradients = {name: each for name, each in plain.items() if name.startswith("gradient")}
    small = _SMALL_SHARE * float(torch.nn.utils.get_total_norm(gradients.values()))
    for name, wanted in plain.items():
        size = max(float(wanted.norm()), small * (name in gradients), 1e-30)
        if not (share := float((fast.get(name, 0) - wanted).norm()) / size) <= _TOLERANCE:
            raise ArithmeticError(f"the {name} differs from a plain step's by {share:.0%}")
