"""Writes a run's model in the format that the file's suffix names."""

import importlib.util
from pathlib import Path
from typing import Any

import jax

from idag_bench.applied.export.tracing import for_any_rows
from idag_bench.output.destinations import check_file
from idag_bench.output.files import atomic_write, prepare_destination
from idag_bench.runs.sources import stored_data_folders
from idag_bench.runs.trained_model import TrainedModel
from idag_data.errors import InputError
from idag_data.images.bit_depth import Ranges

PLATFORMS = ("cpu", "cuda", "tpu")

_ONNX_PRODUCER = b"\x12\x08idag-jax"  # The field that follows an ONNX file's two-byte version.
_OTHER_FORMATS = (
    *(".csv", ".tsv", ".parquet", ".xlsx", ".npy", ".npz", ".json", ".html", ".txt", ".zip"),
    *(".pt", ".pth", ".pkl", ".pickle", ".joblib", ".safetensors", ".h5", ".keras", ".pb"),
    *(".tflite", ".ort", ".pmml", ".mlmodel"),
)


def _as_onnx(model: TrainedModel) -> tuple[bytes, dict[str, Any]]:
    """Returns the model's ONNX file, and a description of it."""
    if (encoding := model.preparation.encoding).kind != "table":
        inputs = "nested arrays or token ids" if encoding.structure else "images"
        raise InputError(
            f"ONNX export is for tables and vectors, and this model takes {inputs}. "
            "Export it with jax.export instead: --out FILE.jax."
        )
    if not importlib.util.find_spec("onnx"):
        raise InputError(
            "Writing .onnx needs the onnx package: pip install onnx, or install idag-jax with "
            "its extra, [onnx]."
        )
    from idag_bench.applied.export.onnx_model import onnx_model

    proto, metadata = onnx_model(model)
    return proto.SerializeToString(), metadata | {"form": "ONNX"}


def _as_jax(model: TrainedModel) -> tuple[bytes, dict[str, Any]]:
    """Returns the model as serialised by `jax.export`, and a description of it."""
    encoding, classes = model.preparation.encoding, model.classes
    jitted, argument = for_any_rows(model.apply, encoding.zeros())
    exported = jax.export.export(jitted, platforms=PLATFORMS)(argument)
    meaning = {"table": "encoded columns", "nested": "arrays"}.get(encoding.kind, "pixels")
    meaning += ", from 0 to 1" * (encoding.kind == "images")
    meaning += ", as idag_bench.load_run(RUN).encode gives them"
    for kind, ends in vars(encoding.ranges or Ranges()).items():
        meaning += f"; in {kind}, {ends[0]:g} is black and {ends[1]:g} is white" if ends else ""
    inputs = [
        {
            "name": f"x{jax.tree_util.keystr(path)}",
            "meaning": meaning,
            "type": str(leaf.dtype),
            "shape": leaf.shape[1:],
        }
        for path, leaf in jax.tree.leaves_with_path(argument)
    ]
    output = {"name": "logits", "meaning": "their softmax is the probabilities"}
    if not classes:
        output = {"name": "prediction", "meaning": "the target, in its own units"}
    (result,) = exported.out_avals
    return bytes(exported.serialize()), {
        "form": f"jax.export, for {', '.join(PLATFORMS)}",
        "inputs": inputs,
        "outputs": [output | {"type": str(result.dtype), "shape": result.shape[1:]}],
        "classes": classes,
    }


def _is_export(path: Path) -> bool:
    """Returns whether `idag export` wrote this file.

    An ONNX file is known by its producer, and a JAX one by its platforms and its size "rows".
    """
    with path.open("rb") as file:
        header = file.read(2 + len(_ONNX_PRODUCER))
    if header[2:] == _ONNX_PRODUCER:
        return True
    if header[2:4] != bytes(2):  # A FlatBuffer opens with a small offset.
        return False
    try:
        exported = jax.export.deserialize(bytearray(path.read_bytes()))
        return exported.platforms == PLATFORMS and str(exported.in_avals[0].shape[0]) == "rows"
    except Exception:  # Other bytes can fail in any way.
        return False


def write(model: TrainedModel, path: Path) -> dict[str, Any]:
    """Writes ONNX to a `.onnx` file, and `jax.export`'s format to any other.

    Returns the file's `form`, `inputs`, `outputs` and `classes`.
    """
    check_file(path, "export", _is_export, stored_data_folders(model.config.data))
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"A model cannot be exported as {path.suffix}. Use .onnx or .jax.")
    content, description = (_as_onnx if path.suffix.lower() == ".onnx" else _as_jax)(model)
    with atomic_write(prepare_destination(path)) as partial:
        partial.write_bytes(content)
    return description
