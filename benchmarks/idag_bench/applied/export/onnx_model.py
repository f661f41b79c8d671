"""Builds the ONNX form of a table's model, from the raw columns to labels or targets."""

import json
from typing import Any

import numpy as np
import onnx

from idag_bench.applied.export.columns import describe_input, encode_columns
from idag_bench.applied.export.graph import GraphBuilder, Value
from idag_bench.applied.export.jaxpr import translate
from idag_bench.runs.preprocessing import Preprocessing
from idag_bench.runs.trained_model import TrainedModel
from idag_data.errors import InputError

FORMAT_VERSION = 1


def _add_outputs(g: GraphBuilder, scores: Value, fitted: Preprocessing) -> list[dict[str, Any]]:
    """Adds the graph's outputs, and returns their entries in the metadata."""
    if not (classes := fitted.classes):
        target = g.cast(g.reshape(scores, [-1]), np.float64)
        target = g.op("Mul", target, np.float64(fitted.target_spread))
        target = g.op("Add", target, np.float64(fitted.target_mean))
        name = g.output("prediction", target, np.float64)
        return [{"name": name, "type": "float64", "meaning": "the target, in its own units"}]
    scores = g.cast(scores, np.float32)
    best = g.op("ArgMax", scores, axis=1, keepdims=0)
    label = g.output("label", g.op("Gather", np.array(classes, object), best), object)
    name = g.output("probabilities", g.op("Softmax", scores, axis=1), np.float32, len(classes))
    return [
        {"name": label, "type": "string", "meaning": "the likeliest class"},
        {"name": name, "type": "float32", "meaning": "one for each class", "shape": [len(classes)]},
    ]


def onnx_model(model: TrainedModel) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """Returns the ONNX model, and its metadata: its `inputs`, `outputs` and `classes`."""
    encoding = model.preparation.encoding
    used = [column for column in encoding.columns if column.is_used]
    if not used:
        raise InputError("No column varied in this run's training, so it has no input to export.")
    g = GraphBuilder(column.name for column in used)
    features = encode_columns(g, encoding.columns, model.config)
    scores = translate(g, model._standardised, features, encoding.shape)
    metadata = {
        "format_version": FORMAT_VERSION,
        "inputs": [describe_input(column) for column in used],
        "outputs": _add_outputs(g, scores, model.preparation),
        "classes": list(model.classes),
    }
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}
    return g.model(texts), metadata
