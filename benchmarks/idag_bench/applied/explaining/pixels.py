"""Saliency maps: which pixels move the model's prediction, and which move each child."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from idag_bench.applied.explaining.responses import DrawnExamples, ExplainedModel, Floats, Indices
from idag_bench.output.figures import as_rgb
from idag_bench.output.pages import data_url

_THUMBNAIL = 128
_CELLS = 14  # Along the longer side of a large picture's map.
_MOST_CHILDREN_MAPPED = 2


def thumbnail(picture: Floats) -> str:
    """Returns a small copy of a picture, as a `data:` URL."""
    low, high = min(picture.min(), 0), max(picture.max(), 1)
    image = Image.fromarray((255 * as_rgb((picture - low) / (high - low))).round().astype(np.uint8))
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return data_url(image)


def describe_pictures(
    model: ExplainedModel, drawn: DrawnExamples, rows: Indices
) -> list[dict[str, Any]]:
    """Returns each row's thumbnail, label and domain."""
    return [
        {
            "picture": thumbnail(picture),
            "label": model.classes[drawn.y[row]] if model.classes else f"{drawn.y[row]:.4g}",
            "domain": str(drawn.domain[row]),
        }
        for row, picture in zip(rows, drawn.inputs(rows), strict=True)
    ]


@jax.jit
def _gradients(function: Any, picture: Any, directions: Any) -> Any:
    """Returns the gradient of `direction @ function(picture)` for each row of `directions`."""
    responses, backward = jax.vjp(lambda x: function(x[None])[0], picture)
    return jax.lax.map(lambda row: backward(row)[0], jnp.asarray(directions, responses.dtype))


def _coarse(values: Floats) -> Floats:
    """Returns a map's magnitude on a coarse grid: a deep network's gradient is noisy by pixel."""
    height, width = (max(round(_CELLS * side / max(values.shape)), 1) for side in values.shape)
    image = Image.fromarray(np.abs(values).astype(np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def measure_pixels(model: ExplainedModel, drawn: DrawnExamples) -> dict[str, Any] | None:
    """Returns maps of `gradient × (picture − median picture)`, or None if there is no gradient."""
    candidates = np.random.default_rng(0).permutation(drawn.evenly_spaced(64))
    rows = drawn.balance_labels(candidates, 4 if model.is_costly else 8)
    reference = drawn.inputs(drawn.evenly_spaced(8 if model.is_costly else 128))
    baseline = np.median(reference, (0, 1, 2) if model.is_costly else 0)
    unit_vectors = np.eye(drawn.responses.shape[1], dtype=np.float32)
    children, classes = unit_vectors[model.num_outputs :][:_MOST_CHILDREN_MAPPED], model.classes
    examples, maps = describe_pictures(model, drawn, rows), []
    for row, picture, example in zip(rows, drawn.inputs(rows), examples, strict=True):
        best = drawn.responses[row, : model.num_outputs].argmax()
        margin = unit_vectors[best] - unit_vectors[: model.num_outputs].mean(0) * bool(classes)
        example["predicted"] = classes[best] if classes else ""
        directions = np.vstack([margin, children])
        try:
            slopes = np.asarray(_gradients(model.differentiable, picture, directions))
        except (ValueError, NotImplementedError):  # As for a `while_loop` or a callback.
            return None
        saliency = np.nan_to_num(slopes * (picture - baseline)).sum(-1)
        maps.append(list(map(_coarse, saliency)) if model.is_costly else saliency)
    by_output = np.array(maps, float).swapaxes(0, 1)
    if not by_output[0].any():
        return None
    by_output /= np.maximum(np.abs(by_output).max((2, 3), keepdims=True), 1e-30)
    of_model, *of_children = by_output.round(2).tolist()
    signed = not model.is_costly
    return {"examples": examples, "signed": signed, "model": of_model, "children": of_children}
