"""Tracing a model's parts, and joining them: the first window, a loop over the rest, the head."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper
from onnxscript import ir
from onnxscript import opset20 as op
from torch import Tensor, nn

from cas.errors import CasError, InputError
from cas.exporting.onnx import ONNX_FILE
from cas.exporting.onnx.parts import Output, Window, traceable
from cas.exporting.tokenizer import onnx_tokenizer
from cas.model.cursor import Cursor
from cas.model.latency import median_seconds, timed_text
from cas.model.model import LanguageModel, Loaded
from cas.model.precision import synthetic_ids

_OPSET, _IR_VERSION = 20, 10
_MOST_INLINE_BYTES = 2_000_000_000
_TOLERANCE_NATS = {"float32": 2e-3, "bfloat16": 0.05, "int8": 0.1}
"""For a token, on average. Rounding makes the smallest difference in a sum a whole step."""
_ANY, _SAME = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO

Nodes = list[onnx.NodeProto]


class _Builder:
    def __init__(self, model: LanguageModel) -> None:
        self._model = traceable(model)
        self.graph = helper.make_model(
            helper.make_graph([], "cas", [], []),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="cas",
        )
        self._weights: set[str] = set()

    def build(self) -> onnx.ModelProto:
        model, spec = self._model, self._model.spec
        ids, first = synthetic_ids(model, 3, spec.window), Window(model)
        features, state = first.read(ids)
        keys, carried = list(state), [f"state.{index}" for index in range(len(state))]
        later = Window(model, keys)
        for _ in range(-(-spec.architecture.memory // spec.stride)):  # Until the memory is full.
            state = later.read(ids, *state.values())[1]
        nodes = [self._slice("input_ids", "zero", "window", "first.ids")]
        nodes += self._traced(
            first,
            (ids[:, :-1].clone(), []),
            ({0: _ANY, 1: _SAME}, []),
            ["first.ids"],
            ["first.features", *carried],
        )
        nodes += self._loop(later, ids, list(state.values()), carried)
        shapes = ({0: _ANY, 1: _ANY},) * 2
        nodes += self._traced(
            Output(model), (ids, features), shapes, ["input_ids", "features"], ["log_probs"]
        )
        graph = self.graph.graph
        graph.node.extend(nodes)
        graph.input.append(
            helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "length"])
        )
        graph.output.append(
            helper.make_tensor_value_info(
                "log_probs", TensorProto.FLOAT, ["batch", "length", spec.vocabulary_size]
            )
        )
        numbers = {"zero": 0, "one": 1, "window": spec.window, "stride": spec.stride}
        numbers["almost.stride"] = spec.stride - 1
        for name, value in numbers.items():
            graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [1], [value]))
        return self.graph

    def _loop(self, later: Window, ids: Tensor, state: list[Tensor], carried: list[str]) -> Nodes:
        """Each further window is padded to full length, and adds its features to those so far."""
        node, info = helper.make_node, helper.make_tensor_value_info
        taken, given = (
            [f"{side}.{name}" for name in ("features", *carried)] for side in ("taken", "given")
        )
        shapes = {0: _ANY}, [{0: _ANY, 1: _SAME}] * len(state)
        steps = [
            node("Add", ["turn", "one"], ["windows"]),
            node("Mul", ["windows", "stride"], ["start"]),
            node("Add", ["start", "window"], ["stop"]),
            self._slice("padded", "start", "stop", "later.ids"),
            *self._traced(
                later,
                (ids, state),
                shapes,
                ["later.ids", *taken[1:]],
                ["later.features", *given[1:]],
            ),
            node("Concat", [taken[0], "later.features"], [given[0]], axis=1),
            node("Identity", ["going"], ["still.going"]),
        ]
        body = helper.make_graph(
            steps,
            "later windows",
            [
                info("turn", TensorProto.INT64, []),
                info("going", TensorProto.BOOL, []),
                *map(_floats, taken),
            ],
            [info("still.going", TensorProto.BOOL, []), *map(_floats, given)],
        )
        ends = ["padded.features", *(f"last.{name}" for name in carried)]
        return [
            node("Shape", ["input_ids"], ["length"], start=1),
            node("Sub", ["length", "window"], ["over"]),
            node("Add", ["over", "almost.stride"], ["rounded"]),
            node("Div", ["rounded", "stride"], ["turns"]),
            node("Max", ["turns", "zero"], ["some.turns"]),
            node("Squeeze", ["some.turns"], ["count"]),
            node("Concat", ["zero", "zero", "zero", "stride"], ["pads"], axis=0),
            node("Pad", ["input_ids", "pads"], ["padded"]),
            node("Loop", ["count", "", "first.features", *carried], ends, body=body),
            self._slice("padded.features", "zero", "length", "features"),
        ]

    @staticmethod
    def _slice(source: str, start: str, stop: str, name: str) -> onnx.NodeProto:
        return helper.make_node("Slice", [source, start, stop, "one"], [name])

    def _traced(
        self,
        part: nn.Module,
        example: tuple[Any, ...],
        shapes: Any,
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> Nodes:
        """Weights keep their names, so that the parts share them. All else gets a prefix."""
        program = torch.onnx.export(
            part.eval(),
            example,
            dynamic_shapes=shapes,
            opset_version=_OPSET,
            custom_translation_table=_translations(),
            optimize=False,
            verbose=False,
        )
        assert program
        graph = program.model.graph
        weights = {name for name, _ in (*part.named_parameters(), *part.named_buffers())}
        own = [value for name, value in graph.initializers.items() if name not in weights]
        made = [
            value for node in ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs
        ]
        for number, value in enumerate([*own, *made]):
            value.name = f"{outputs[0]}/{number}"
        for value, name in zip(graph.inputs, inputs, strict=True):
            value.name = name
        for name, value in graph.initializers.items():
            if value.uses() and name not in self._weights:
                self._weights.add(name)
                ir.serde.serialize_tensor_into(
                    stored := self.graph.graph.initializer.add(), value.const_value
                )
                stored.name = name
        nodes = [ir.serde.serialize_node(node) for node in graph]
        for node in nodes:  # The tracer's notes hold paths of this machine.
            for field in ("name", "metadata_props", "doc_string"):
                node.ClearField(field)
        pairs = zip(graph.outputs, outputs, strict=True)
        return nodes + [helper.make_node("Identity", [value.name], [name]) for value, name in pairs]


def _translations() -> dict[Any, Any]:
    """The operator exists only once transformers has built a mixture of experts."""
    grouped = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return {grouped.default: _grouped_product} if grouped else {}


def _grouped_product(rows: Any, weights: Any, ends: Any) -> Any:
    """ONNX has none, so each expert multiplies all the rows, and keeps only its own."""
    count = op.Squeeze(op.Shape(rows, end=1))
    places = op.Range(op.Constant(value_int=0), count, op.Constant(value_int=1))
    ends = op.Unsqueeze(op.Cast(ends, to=TensorProto.INT64), [1])
    before = op.Cast(op.Less(places, ends), to=TensorProto.FLOAT)
    own = op.Sub(before, op.Pad(before, [1, 0, -1, 0]))
    return op.ReduceSum(op.Mul(op.MatMul(rows, weights), op.Unsqueeze(own, [2])), [0], keepdims=0)


def _floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3)


@torch.no_grad()
def save_onnx(folder: Path, loaded: Loaded) -> float:
    """Returns its latency in ONNX Runtime, having checked there that it scores as CAS does."""
    model = loaded.model
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = _Builder(model).build()
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise InputError(
            f"PyTorch cannot trace the blocks of {model.spec.architecture.base} ({cause}). "
            "Use --format transformers or cas."
        ) from error
    is_large = sum(len(each.raw_data) for each in graph.graph.initializer) > _MOST_INLINE_BYTES
    onnx.save(
        graph, folder / ONNX_FILE, save_as_external_data=is_large, location=f"{ONNX_FILE}.data"
    )
    del graph
    onnx_tokenizer(loaded.lexicon).save(str(folder / "tokenizer.json"), pretty=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(folder / ONNX_FILE, options, ["CPUExecutionProvider"])
    for shape in ((1, 1), (2, 5), (1, model.spec.window + 3)):
        _check(session, model, synthetic_ids(model, *shape))
    text = {"input_ids": timed_text(model)[None, :-1].astype("int64")}
    return median_seconds(lambda: session.run(None, text))


def _check(session: Any, model: LanguageModel, ids: Tensor) -> None:
    features, cursor = Cursor.fresh(model, len(ids)).read(ids)
    ours = cursor.log_probs(features[:, -5:])
    theirs = torch.from_numpy(session.run(None, {"input_ids": ids.numpy()})[0][:, -5:])
    error = float((ours.exp() * (ours - theirs).abs()).sum(-1).mean())
    if not error <= _TOLERANCE_NATS[model.precision]:
        raise CasError(
            f"ONNX Runtime's scores differ from CAS's by {error:.3g} nats a token, so nothing is "
            "exported. Use --format cas."
        )
