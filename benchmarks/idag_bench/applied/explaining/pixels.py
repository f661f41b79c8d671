"""Which pixels move the model's prediction, and which move each child."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from idag_bench.applied.explaining.sample import Floats, Probe, Sample
from idag_bench.output.figures import as_rgb
from idag_bench.output.markup import data_url

_THUMBNAIL = 128
_CELLS = 14  # Along the longer side of a large picture's map.
_MOST_CHILDREN_MAPPED = 2


def thumbnail(picture: Floats) -> str:
    low, high = min(picture.min(), 0), max(picture.max(), 1)
    image = Image.fromarray((255 * as_rgb((picture - low) / (high - low))).round().astype(np.uint8))
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return data_url(image)


def shown_examples(probe: Probe, sample: Sample, rows: NDArray[np.integer]) -> list[dict[str, str]]:
    classes = probe.model.classes
    return [
        {
            "picture": thumbnail(picture),
            "label": classes[sample.y[row]] if classes else f"{sample.y[row]:.4g}",
            "domain": str(sample.domain[row]),
        }
        for row, picture in zip(rows, sample.inputs(rows), strict=True)
    ]


@jax.jit
def _gradients(function: Any, picture: Any, directions: Any) -> Any:
    """Gives the gradient of each [directions, responses] combination, for one picture."""
    responses, backward = jax.vjp(lambda x: function(x[None])[0], picture)
    return jax.lax.map(lambda each: backward(each)[0], jnp.asarray(directions, responses.dtype))


def _coarse(values: Floats) -> Floats:
    """A deep network's gradient is noise from pixel to pixel, so only its local size is kept."""
    height, width = (max(round(_CELLS * side / max(values.shape)), 1) for side in values.shape)
    image = Image.fromarray(np.abs(values).astype(np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def measure_pixels(probe: Probe, sample: Sample) -> dict[str, Any] | None:
    """Maps `gradient × (picture − median picture)`. It is None for a model with no gradient."""
    candidates = np.random.default_rng(0).permutation(sample.spread(64))
    rows = sample.varied(candidates, 4 if probe.is_costly else 8)
    others = sample.inputs(sample.spread(8 if probe.is_costly else 128))
    usual = np.median(others, (0, 1, 2) if probe.is_costly else 0)
    units = np.eye(sample.responses.shape[1], dtype=np.float32)
    children, classes = units[probe.outputs :][:_MOST_CHILDREN_MAPPED], probe.model.classes
    gradients, maps = functools.partial(_gradients, probe.differentiable), []
    examples = shown_examples(probe, sample, rows)
    for row, picture, example in zip(rows, sample.inputs(rows), examples, strict=True):
        best = sample.responses[row, : probe.outputs].argmax()
        toward = units[best] - units[: probe.outputs].mean(0) * bool(classes)
        example["predicted"] = classes[best] if classes else ""
        try:
            slopes = np.asarray(gradients(picture, np.vstack([toward, children])))
        except (ValueError, NotImplementedError):  # As for a `while_loop` or a callback.
            return None
        own = np.nan_to_num(slopes * (picture - usual)).sum(-1)
        maps.append([_coarse(each) if probe.is_costly else each for each in own])
    by_output = np.array(maps, float).swapaxes(0, 1)
    if not by_output[0].any():
        return None
    by_output /= np.maximum(np.abs(by_output).max((2, 3), keepdims=True), 1e-30)
    model, *of_children = by_output.round(2).tolist()
    signed = not probe.is_costly
    return {"examples": examples, "signed": signed, "model": model, "children": of_children}
