"""RICE's consistency loss, on plain arrays."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool, Float, Scalar

from idag_jax.core.numerics import masked_mean, norm


def consistency_loss(
    outputs: Float[ArrayLike, "batch k"],
    view_outputs: Float[ArrayLike, "batch views k"],
    *,
    mask: Bool[ArrayLike, " batch"] | None = None,
    view_mask: Bool[ArrayLike, "batch views"] | None = None,
    squared: bool = False,
    maximum: Literal["example", "batch"] = "example",
    sharpness: Scalar | float = 0.2,
) -> Scalar:
    """Measures how far a model's outputs on the views are from its outputs on the examples.

    Computes `mean_i max_T ‖h(xᵢ) − h(T(xᵢ))‖₂`, the second term of RICE's Eq. 7 without its weight.
    Where the two outputs are equal the gradient is 0, not NaN.

    Args:
        outputs: The model's outputs on the examples, [batch, k].
        view_outputs: Its outputs on each example's views, [batch, views, k].
        mask: [batch], False for examples that are padding.
        view_mask: [batch, views], False for a missing view. An example with none contributes 0.
        squared: Use the squared distance, as appendix C.1 does.
        maximum: "example" takes each example's worst view (Eq. 7). "batch" averages each view over
            the batch, and weighs the averages by their softmax at `sharpness` (appendix C.1).
        sharpness: The inverse temperature of that softmax.

    Returns:
        A non-negative scalar.

    Example:
        >>> outputs, view_outputs = jnp.zeros((1, 2)), jnp.array([[[3.0, 4.0], [1.0, 0.0]]])
        >>> round(float(rice_jax.consistency_loss(outputs, view_outputs)), 3)
        5.0
    """
    anchor, views = jnp.asarray(outputs), jnp.asarray(view_outputs)
    if anchor.ndim != 2 or views.ndim != 3 or views.shape[::2] != anchor.shape:
        raise ValueError(
            f"Expected outputs [batch, k] and view_outputs [batch, views, k], "
            f"not {anchor.shape} and {views.shape}."
        )
    if maximum not in ("example", "batch"):
        raise ValueError(f"maximum must be 'example' or 'batch', not {maximum!r}.")
    real = jnp.ones(len(anchor), bool) if mask is None else jnp.asarray(mask, bool)
    present = jnp.broadcast_to(real[:, None], views.shape[:2])
    if view_mask is not None:
        present &= jnp.asarray(view_mask, bool)

    differences = jnp.where(present[..., None], views - anchor[:, None], 0.0)
    distances = jnp.sum(jnp.square(differences), axis=-1) if squared else norm(differences)
    if maximum == "example":
        return masked_mean(jnp.max(distances, axis=1, initial=0), real)
    means = jax.vmap(masked_mean, in_axes=1)(distances, present)
    logits = jnp.where(present.any(0), sharpness * means, jnp.finfo(means.dtype).min)
    return jnp.sum(jax.nn.softmax(logits) * means)
