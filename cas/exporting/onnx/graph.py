"""One ONNX graph from ids to log-probabilities, traced from the model's own code."""

import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from string import Template
from typing import Any

import onnx
import onnxruntime
import torch
from onnxscript import ir
from onnxscript import opset20 as op
from torch import Tensor, nn

from cas.errors import CasError, InputError
from cas.exporting.onnx import ONNX_FILE
from cas.exporting.tokenizer import onnx_tokenizer
from cas.model.backbones.interface import State
from cas.model.cursor import Cursor
from cas.model.latency import median_seconds, timed_text
from cas.model.model import LanguageModel, Loaded
from cas.model.precision import synthetic_ids

_OPSET = 20
_MOST_INLINE_BYTES = 2_000_000_000
_TOLERANCE_NATS = {"float32": 2e-3, "bfloat16": 0.05, "int8": 0.1}
"""For a token, on average. Quantisation can make the last bit of a sum a whole step."""
_ANY, _SAME = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
_GRAPH = Template("""
<ir_version: 10, opset_import: ["": $opset], producer_name: "cas">
cas (int64[batch, length] input_ids) => (float[batch, length, $size] log_probs)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] window = {$window}, int64[1] stride = {$stride},
 int64[1] uncounted = {$uncounted}, int64[4] pads = {0, 0, 0, $stride}>
{
    first_ids = Slice(input_ids, zero, window, one)
    $first = First(first_ids)
    length = Shape<start = 1>(input_ids)
    beyond = Sub(length, uncounted)
    windows = Div(beyond, stride)
    turns = Max(windows, zero)
    count = Squeeze(turns)
    padded = Pad(input_ids, pads)
    $last = Loop(count, "", $first) <
        body = later (int64 turn, bool going, $typed_taken) => (bool still_going, $typed_given) {
            done = Add(turn, one)
            start = Mul(done, stride)
            stop = Add(start, window)
            later_ids = Slice(padded, start, stop, one)
            later_features $given_state = Later(later_ids $taken_state)
            given_0 = Concat<axis = 1>(taken_0, later_features)
            still_going = Identity(going)
        }
    >
    features = Slice(last_0, zero, length, one)
    log_probs = Output(input_ids, features)
}
""")
"""The loop over windows, in ONNX's text form. Traced nodes replace First, Later and Output.

Later windows are padded to full length. The loop carries the features so far, then the state.
"""


class _Window(nn.Module):
    """The first window, of any length, or with `keys` for the state that it takes, a later one."""

    def __init__(self, model: LanguageModel, keys: list[str] | None = None) -> None:
        super().__init__()
        self.model, self.keys = model, keys

    def forward(self, ids: Tensor, state: list[Tensor]) -> tuple[Tensor, State]:
        spec = self.model.spec
        skip = 0 if self.keys is None else spec.window - spec.stride
        before = dict(zip(self.keys or (), state, strict=True))
        return self.model(ids, before, self.model.options(skip=skip, stride=spec.stride))


class _Output(nn.Module):
    """The head and any blend, on a whole text's features."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, features: Tensor) -> Tensor:
        return self.model.log_probs(features, self.model.remember(None, ids, features))


def _build(model: LanguageModel) -> onnx.ModelProto:
    spec = model.spec
    ids, first = synthetic_ids(model, 3, spec.window), _Window(model)
    features, state = first(ids, [])
    later = _Window(model, list(state))
    for _ in range(-(-spec.architecture.memory // spec.stride)):  # Until the memory is full.
        state = later(ids, list(state.values()))[1]
    varying = {0: _ANY, 1: _SAME}
    parts = {
        "First": (first, (ids[:, :-1].clone(), []), (varying, [])),
        "Later": (later, (ids, list(state.values())), ({0: _ANY}, [varying] * len(state))),
        "Output": (_Output(model), (ids, features), ({0: _ANY, 1: _ANY},) * 2),
    }
    names = {"opset": _OPSET, "size": spec.vocabulary_size, **asdict(spec.protocol)}
    names["uncounted"] = spec.window - spec.stride + 1
    for side in ("first", "last", "taken", "given"):
        carried = [f"{side}_{index}" for index in range(1 + len(state))]
        names[side], names[f"{side}_state"] = ", ".join(carried), ", ".join(["", *carried[1:]])
        names[f"typed_{side}"] = ", ".join(f"float[?, ?, ?] {name}" for name in carried)
    built = onnx.parser.parse_model(_GRAPH.substitute(names))
    (loop,) = (node for node in built.graph.node if node.op_type == "Loop")
    for graph in (loop.attribute[0].g, built.graph):
        nodes = []
        for node in graph.node:
            is_part = node.op_type in parts
            nodes += _traced(*parts[node.op_type], node, built.graph) if is_part else [node]
        del graph.node[:]
        graph.node.extend(nodes)
    return built


def _traced(
    part: nn.Module, example: Any, shapes: Any, call: onnx.NodeProto, whole: onnx.GraphProto
) -> list[onnx.NodeProto]:
    """The nodes that take the place of `call`. Their weights are added to the `whole` graph.

    Weights keep their names, so that the parts share them. All else gets a prefix.
    """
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
    made = [value for node in ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs]
    for number, value in enumerate([*own, *made]):
        value.name = f"{call.op_type}/{number}"
    for value, name in zip(graph.inputs, call.input, strict=True):
        value.name = name
    known = {each.name for each in whole.initializer}
    for name, value in graph.initializers.items():
        if value.uses() and name not in known:
            ir.serde.serialize_tensor_into(stored := whole.initializer.add(), value.const_value)
            stored.name = name
    nodes = [ir.serde.serialize_node(node) for node in graph]
    for node in nodes:  # The tracer's notes hold paths of this machine.
        for field in ("name", "metadata_props", "doc_string"):
            node.ClearField(field)
    pairs = zip(graph.outputs, call.output, strict=True)
    return nodes + [
        onnx.helper.make_node("Identity", [value.name], [name]) for value, name in pairs
    ]


def _translations() -> dict[Any, Any]:
    """Operators that ONNX lacks, or that the exporter's own translation does not suit."""
    aten = torch.ops.aten
    table = {
        aten.searchsorted.Tensor: _binary_search,
        aten.repeat_interleave.Tensor: _repeat_indices,
        aten.logaddexp.default: _log_add_exp,
    }
    # This operator exists only once transformers has built a mixture of experts.
    grouped = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return table | {grouped.default: _grouped_product} if grouped else table


def _log_add_exp(one: Any, other: Any) -> Any:
    """The exporter's takes both exponentials, which may underflow."""
    return op.Add(op.Max(one, other), op.Softplus(op.Neg(op.Abs(op.Sub(one, other)))))


def _binary_search(keys: Any, wanted: Any) -> Any:
    """The last key must be larger than any that is wanted."""
    found, size = op.Sub(wanted, wanted), keys.shape[0]
    while half := size // 2:
        is_later = op.Less(op.Gather(keys, op.Add(found, half - 1)), wanted)
        found, size = op.Where(is_later, op.Add(found, half), found), size - half
    return found


def _repeat_indices(counts: Any) -> Any:
    """Index i, counts[i] times. The exporter's takes memory for len(counts) × their sum."""
    ends = op.CumSum(counts, 0)
    zeros = op.Expand(op.Constant(value_int=0), op.Add(op.Gather(ends, [-1]), 1))
    ones = op.Expand(op.Constant(value_int=1), op.Shape(ends))
    return op.Slice(op.CumSum(op.ScatterElements(zeros, ends, ones, reduction="add"), 0), [0], [-1])


def _grouped_product(rows: Any, weights: Any, ends: Any) -> Any:
    """Each expert multiplies all the rows, and keeps only its own."""
    count = op.Squeeze(op.Shape(rows, end=1))
    places = op.Range(op.Constant(value_int=0), count, op.Constant(value_int=1))
    ends = op.Unsqueeze(op.Cast(ends, to=onnx.TensorProto.INT64), [1])
    before = op.Cast(op.Less(places, ends), to=onnx.TensorProto.FLOAT)
    own = op.Sub(before, op.Pad(before, [1, 0, -1, 0]))
    return op.ReduceSum(op.Mul(op.MatMul(rows, weights), op.Unsqueeze(own, [2])), [0], keepdims=0)


@torch.no_grad()
def save_onnx(folder: Path, loaded: Loaded) -> float:
    """Returns its latency in ONNX Runtime, having checked there that it scores as CAS does."""
    model = loaded.model
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = _build(model)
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
        ids = synthetic_ids(model, *shape)
        features, cursor = Cursor.fresh(model, len(ids)).read(ids)
        ours = cursor.log_probs(features[:, -5:])
        theirs = torch.from_numpy(session.run(None, {"input_ids": ids.numpy()})[0][:, -5:])
        gap = float((ours.exp() * (ours - theirs).abs()).sum(-1).mean())
        if not gap <= _TOLERANCE_NATS[model.precision]:
            raise CasError(
                f"ONNX Runtime's scores differ from CAS's by {gap:.3g} nats a token, so nothing "
                "is exported. Use --format cas."
            )
    text = {"input_ids": timed_text(model)[None, :-1].astype("int64")}
    return median_seconds(lambda: session.run(None, text))
