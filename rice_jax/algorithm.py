"""RICE, Algorithm 1, as an extra loss that joins any algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar

from idag_jax import Algorithm, erm
from idag_jax.core.batches import leading_shape, where_rows
from idag_jax.core.config import check_fields
from idag_jax.core.contract import Batch, ExtraLoss, Forward, Hyper, Inputs, Metrics
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Shared
from idag_jax.core.tasks import Task
from rice_jax.consistency import consistency_loss

Transformation = Callable[[PRNGKeyArray, Inputs], Inputs]
"""From a key and x, [batch, domain, ...], to one view of that shape or several on a new axis 2."""

_SHARE_OF_VIEWS = {"inputs": 0.0, "both": 0.5, "views": 1.0}


@dataclass(frozen=True, kw_only=True)
class RiceConfig:
    """Holds the settings of `rice` and `rice_loss`.

    Attributes:
        consistency_weight: λ₀, the weight of the consistency loss.
        supervise: Where the task's loss is taken: on the "inputs" (Eq. 7), on the "views", or half
            on each for "both" (appendix C.3).
        maximum: "example" takes each example's worst view. "batch" takes a soft maximum over the
            views' means in the batch.
        squared: Whether to square the distance between outputs.
        sharpness: The inverse temperature of the soft maximum.
        all_views_up_to: With more views than this, "example" saves memory by sending only the
            worst view through a backward pass.

    Example:
        >>> rice_jax.RiceConfig(consistency_weight=1.0, supervise="inputs").supervise
        'inputs'
    """

    consistency_weight: float = 0.5
    supervise: Literal["inputs", "views", "both"] = "both"
    maximum: Literal["example", "batch"] = "example"
    squared: bool = False
    sharpness: float = 0.2
    all_views_up_to: int = 4

    def __post_init__(self) -> None:
        check_fields(self)


def _with_view_axis(made: Inputs, x: Inputs) -> Inputs:
    is_one = jax.tree.map(jnp.ndim, made) == jax.tree.map(jnp.ndim, x)
    return jax.tree.map(lambda leaf: leaf[:, :, None], made) if is_one else made


def _check_views(views: Inputs, x: Inputs) -> None:
    of_examples = jax.tree.map(lambda leaf: leaf.shape[:2] + leaf.shape[3:], views)
    if of_examples != (expected := jax.tree.map(jnp.shape, x)):
        raise ValueError(
            f"Views must be [batch, domain, views, ...] like x, {expected}, "
            f"not {jax.tree.map(jnp.shape, views)}."
        )


@dataclass(frozen=True)
class _RiceLoss:
    task: Task
    config: RiceConfig
    transformations: tuple[Transformation, ...]

    @property
    def hyper(self) -> dict[str, float]:
        share = _SHARE_OF_VIEWS[self.config.supervise]
        numbers = {
            "consistency_weight": self.config.consistency_weight,
            "sharpness": self.config.sharpness,
            "view_supervised_weight": share,
        }
        return numbers | {"supervised_weight": 1 - share} if share else numbers

    def views(self, batch: Batch, key: PRNGKeyArray) -> tuple[Inputs, Array]:
        """Stacks the batch's own views and the transformations', with a mask of the real ones."""
        x = batch["x"]
        groups = [(batch["views"], batch.get("view_mask", True))] if "views" in batch else []
        for index, transform in enumerate(self.transformations):
            groups.append((_with_view_axis(transform(jax.random.fold_in(key, index), x), x), True))
        if not groups:
            raise ValueError("RICE needs views: pass `views=`, or put 'views' in each batch.")
        masks = []
        for views, mask in groups:
            _check_views(views, x)
            masks.append(jnp.broadcast_to(jnp.asarray(mask, bool), leading_shape(views, 3)))
        present = jnp.concatenate(masks, axis=2) & batch["mask"][..., None]

        def stacked(own: Array, *views: Array) -> Array:
            # The example stands in for a view that it lacks, so padding reaches no batch statistic.
            return where_rows(present, jnp.concatenate(views, axis=2), own[:, :, None])

        return jax.tree.map(stacked, x, *(views for views, _ in groups)), present

    def terms(
        self, outputs: Array, view_outputs: Array, present: Array, batch: Batch, hyper: Hyper
    ) -> tuple[Scalar, Scalar]:
        """Computes the consistency loss, and the task's loss on the views."""
        consistency = consistency_loss(
            jax.lax.collapse(outputs, 0, 2),
            jax.lax.collapse(view_outputs, 0, 2),
            mask=batch["mask"].ravel(),
            view_mask=jax.lax.collapse(present, 0, 2),
            squared=self.config.squared,
            maximum=self.config.maximum,
            sharpness=hyper["sharpness"],
        )
        # Each example counts once however many views it has; one with none is its own view.
        losses = jax.vmap(self.task.loss, in_axes=(2, None), out_axes=2)(view_outputs, batch["y"])
        counted = present | ~present.any(2, keepdims=True)
        return consistency, masked_mean(jnp.mean(losses, axis=2, where=counted), batch["mask"])

    def terms_in_fixed_memory(
        self,
        forward: Forward,
        views: Inputs,
        present: Array,
        batch: Batch,
        key: PRNGKeyArray,
        hyper: Hyper,
    ) -> tuple[Scalar, Scalar]:
        """Computes `terms` one view at a time, and repeats only the views that need a gradient.

        The maximum's gradient is the worst view's. The supervised term keeps its value, and takes
        its gradient from one random view of each example, which is right on average.
        """
        outputs = forward(batch["x"])

        def on_view(at: Array) -> Array:
            return jax.lax.stop_gradient(forward(jax.tree.map(lambda leaf: leaf[:, :, at], views)))

        seen = jnp.moveaxis(jax.lax.map(on_view, jnp.arange(present.shape[2])), 0, 2)

        def terms_of_highest(scores: Array) -> tuple[Scalar, Scalar]:
            at = jnp.argmax(jnp.where(present, scores, -1), axis=2)
            pick = jax.vmap(jax.vmap(lambda own, at: own[at]))
            chosen = jax.tree.map(lambda leaf: pick(leaf, at), views)
            real = present.any(2, keepdims=True)
            return self.terms(outputs, forward(chosen)[:, :, None], real, batch, hyper)

        consistency, _ = terms_of_highest(jnp.square(seen - outputs[:, :, None]).sum(-1))
        _, supervised = self.terms(outputs, seen, present, batch, hyper)
        if self.config.supervise != "inputs":
            _, sampled = terms_of_highest(jax.random.uniform(key, present.shape))
            supervised += sampled - jax.lax.stop_gradient(sampled)
        return consistency, supervised

    def __call__(
        self, forward: Forward, batch: Batch, key: PRNGKeyArray, hyper: Hyper
    ) -> tuple[Scalar, Metrics]:
        views, present = self.views(batch, key)
        if self.config.maximum == "example" and present.shape[2] > self.config.all_views_up_to:
            key = jax.random.fold_in(key, len(self.transformations))
            terms = self.terms_in_fixed_memory(forward, views, present, batch, key, hyper)
        else:
            view_outputs = jax.vmap(forward, in_axes=2, out_axes=2)(views)
            terms = self.terms(forward(batch["x"]), view_outputs, present, batch, hyper)
        consistency, supervised = terms
        total = hyper["consistency_weight"] * consistency
        total += hyper["view_supervised_weight"] * supervised
        return total, {"consistency": consistency, "view_supervised": supervised}


def rice_loss(
    *,
    task: Task,
    config: RiceConfig | None = None,
    views: Transformation | Sequence[Transformation] = (),
) -> ExtraLoss:
    """Builds RICE's loss as a term to add to any algorithm, through its `extra_losses`.

    The term is `λ₀ · mean(max_T ‖h(x) − h(T(x))‖₂)`, for the model h and the views T. It also moves
    the share of the task's loss that `config.supervise` sets onto the views.

    Args:
        task: That algorithm's task.
        config: The method's settings. Its floats become part of `state.hyper`.
        views: Pure functions ``(key, x) → view`` that leave the label's causes unchanged. A batch's
            own `views` and `view_mask` are used as well.

    Returns:
        A function `(forward, batch, key, hyper) → (loss, metrics)`.

    Example:
        >>> backbone, task = idag_jax.backbones.ConvNet(), idag_jax.Classification(2)
        >>> term = rice_jax.rice_loss(task=task, views=rice_jax.transforms.grey)
        >>> algorithm = idag_jax.idag(backbone, task=task, extra_losses=[term])
    """
    return _RiceLoss(task, config or RiceConfig(), (views,) if callable(views) else tuple(views))


def rice(
    backbone: Backbone,
    *,
    task: Task,
    config: RiceConfig | None = None,
    views: Transformation | Sequence[Transformation] = (),
    **shared: Unpack[Shared],
) -> Algorithm:
    """Builds RICE, which trains a model to give the same outputs on an example and on its views.

    It adds `λ₀ · mean(max_T ‖h(x) − h(T(x))‖₂)` to ERM's loss, for the model h and the views T.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: A `RiceConfig`, or None for the defaults.
        views: Pure functions `(key, x) → view` on [batch, domain, ...] that leave the label's
            causes unchanged. A batch's own `views` and `view_mask` are used as well.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `idag_jax.fit`.

    Example:
        >>> def jitter_last_column(key, x):
        ...     return x.at[..., -1].add(jax.random.normal(key, x.shape[:2]))
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> algorithm = rice_jax.rice(backbone, task=task, views=jitter_last_column)
    """
    own = rice_loss(task=task, config=config, views=views)
    shared["extra_losses"] = (own, *shared.get("extra_losses", ()))
    return erm(backbone, task=task, **shared)
