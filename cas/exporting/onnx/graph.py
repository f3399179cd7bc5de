"""Tracing the model's own code into the ONNX graphs, saving them, and checking what they give."""

import logging
import mmap
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.external_data_helper import set_external_data
from onnxscript import ir
from onnxscript import opset20 as op
from torch import nn

from cas.errors import CasError, InputError
from cas.exporting.onnx import ONNX_FILE, STEP_FILE
from cas.exporting.onnx.parts import graphs_and_parts
from cas.exporting.tokenizer import onnx_tokenizer
from cas.model.cursor import Cursor
from cas.model.latency import median_seconds, timed_text
from cas.model.model import LanguageModel, Loaded
from cas.model.precision import synthetic_ids

_OPSET = 20
_MOST_INLINE_BYTES, _LEAST_SHARED_BYTES = 2_000_000_000, 1024
_TOLERANCE_NATS = {"float32": 2e-3, "bfloat16": 0.05, "int8": 0.1}
"""For a token, on average. Quantisation can make the last bit of a sum a whole step."""
_CHECKED_TOKENS = 5
_HEADER = f'<ir_version: 10, opset_import: ["": {_OPSET}], producer_name: "cas">'


def _build(model: LanguageModel) -> list[onnx.ModelProto]:
    """Both graphs call a part with the same names, so each part is traced once."""
    (texts, parts), traced = graphs_and_parts(model), dict[str, Any]()
    graphs = [onnx.parser.parse_model(_HEADER + text) for text in texts]
    for built in graphs:
        (loop,) = (node for node in built.graph.node if node.op_type == "Loop")
        weights: dict[str, Any] = {}
        for graph in (loop.attribute[0].g, built.graph):
            nodes: list[onnx.NodeProto] = []
            for node in graph.node:
                if node.op_type in parts:
                    traced[node.op_type] = _traced(node, *parts.pop(node.op_type))
                own_nodes, own_weights = traced.get(node.op_type, ([node], {}))
                nodes, weights = nodes + own_nodes, weights | own_weights
            del graph.node[:]
            graph.node.extend(nodes)
        for name, weight in weights.items():
            ir.serde.serialize_tensor_into(stored := built.graph.initializer.add(), weight)
            stored.name = name
    return graphs


def _traced(
    call: onnx.NodeProto, part: nn.Module, example: Any, shapes: Any
) -> tuple[list[onnx.NodeProto], dict[str, Any]]:
    """The nodes that take the place of `call`, and their weights.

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
    graph = ir.passes.common.ShapeInferencePass(strict_mode=False)(program.model).model.graph
    for each in ir.traversal.RecursiveGraphIterator(graph):
        # As it loads, ONNX Runtime warns of every CastLike that it cannot fold.
        if each.op_type == "CastLike" and (like := each.inputs[1]) and like.dtype:
            each.op_type, each.attributes["to"] = "Cast", ir.AttrInt64("to", like.dtype)
            each.resize_inputs(1)
    weights = {name for name, _ in (*part.named_parameters(), *part.named_buffers())}
    own = [value for name, value in graph.initializers.items() if name not in weights]
    made = [value for node in ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs]
    for number, value in enumerate([*own, *made]):
        value.name = f"{call.op_type}/{number}"
    for value, name in zip(graph.inputs, call.input, strict=True):
        value.name = name
    nodes = [ir.serde.serialize_node(node) for node in graph]
    for node in nodes:  # The tracer's notes hold paths of this machine.
        for field in ("name", "metadata_props", "doc_string"):
            node.ClearField(field)
    pairs = zip(graph.outputs, call.output, strict=True)
    nodes += [onnx.helper.make_node("Identity", [value.name], [name]) for value, name in pairs]
    used = {name: each.const_value for name, each in graph.initializers.items() if each.uses()}
    return nodes, used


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


def _share_weights(step: onnx.ModelProto, saved: onnx.ModelProto, path: Path) -> None:
    """`step` points to the weights where they are stored already, so a folder holds them once."""
    own, offset = {each.name: each for each in step.graph.initializer}, 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stored:
        for theirs in (each for each in saved.graph.initializer if each.name in own):
            if theirs.external_data:
                own[theirs.name].CopyFrom(theirs)
            elif len(raw := theirs.raw_data) > _LEAST_SHARED_BYTES:
                offset = stored.find(raw, offset)
                set_external_data(own[theirs.name], path.name, offset, len(raw))
                own[theirs.name].ClearField("raw_data")


@torch.no_grad()
def save_onnx(folder: Path, loaded: Loaded) -> float:
    """Returns its latency in ONNX Runtime, having checked there that it scores as CAS does."""
    model = loaded.model
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            graph, step = _build(model)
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
    _share_weights(step, graph, folder / ONNX_FILE)
    onnx.save(step, folder / STEP_FILE)
    del graph, step
    onnx_tokenizer(loaded.lexicon).save(str(folder / "tokenizer.json"), pretty=False)
    _check(model, _stepped(folder / STEP_FILE))
    score = partial(_session(folder / ONNX_FILE).run, None)
    _check(model, lambda ids: score({"input_ids": ids})[0][:, -_CHECKED_TOKENS:])
    text = {"input_ids": timed_text(model)[None, :-1].astype("int64")}
    return median_seconds(lambda: score(text))


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _stepped(path: Path) -> Callable[[Any], Any]:
    """From ids to their last log-probabilities, which are asked for one at a time."""
    _, *states = (session := _session(path)).get_inputs()

    def run(ids: Any) -> Any:
        state, found = [np.zeros((len(ids), 0, *each.shape[2:]), "float32") for each in states], []
        state[0], names = ids[:, :0], [each.name for each in session.get_inputs()]
        for new in np.split(ids, range(1, ids.shape[1])[1 - _CHECKED_TOKENS :], 1):
            log_probs, *state = session.run(None, dict(zip(names, [new, *state], strict=True)))
            found.append(log_probs)
        return np.stack(found, 1)

    return run


def _check(model: LanguageModel, run: Callable[[Any], Any]) -> None:
    for shape in ((1, 1), (2, 5), (1, model.spec.window + 3)):
        ids = synthetic_ids(model, *shape)
        features, cursor = Cursor.fresh(model, len(ids)).read(ids)
        ours, theirs = cursor.log_probs(features[:, -_CHECKED_TOKENS:]), run(ids.numpy())
        gap = float((ours.exp() * (ours - torch.from_numpy(theirs)).abs()).sum(-1).mean())
        if not gap <= _TOLERANCE_NATS[model.precision]:
            raise CasError(
                f"ONNX Runtime's scores differ from CAS's by {gap:.3g} nats a token, so nothing "
                "is exported. Use --format cas."
            )
