"""RICE, Algorithm 1, as an extra loss that can be added to any algorithm."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar

from idag_jax import Algorithm, erm
from idag_jax.core.batches import flat_rows, leading_shape, where_rows
from idag_jax.core.config import check_fields
from idag_jax.core.contract import Batch, ExtraLoss, Forward, Hyper, Inputs, Metrics
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Shared
from idag_jax.core.tasks import Classification, Task
from rice_jax.consistency import consistency_loss
from rice_jax.inside import InsideView

Transformation = Callable[[PRNGKeyArray, Inputs], Inputs]
"""Maps a key and x, [batch, domain, ...], to one view of that shape or several on a new axis 2."""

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
        compare: Whether the distance is between a classifier's "logits" or its "probabilities".
            With views that change much, logits are pulled to zero and may never learn.
        views_per_example: If above 0, each example gets only this many of its views in a step,
            drawn at random, which saves time. A view inside the network is not counted.
        squared: Whether to square the distance between outputs.
        sharpness: The inverse temperature of the soft maximum.
        all_views_up_to: With more views than this, "example" saves memory by sending only the
            worst view through a backward pass.

    Example:
        >>> config = rice_jax.RiceConfig(consistency_weight=1.0, supervise="inputs")
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> algorithm = rice_jax.rice(backbone, task=task, config=config, views=lambda key, x: -x)
        >>> int(idag_jax.fit(algorithm, [batch]).state.step)
        1
    """

    consistency_weight: float = 0.5
    supervise: Literal["inputs", "views", "both"] = "both"
    maximum: Literal["example", "batch"] = "example"
    compare: Literal["logits", "probabilities"] = "logits"
    views_per_example: int = 0
    squared: bool = False
    sharpness: float = 0.2
    all_views_up_to: int = 4

    def __post_init__(self) -> None:
        check_fields(self)


def _with_view_axis(views: Inputs, x: Inputs) -> Inputs:
    """Adds axis 2 to a transformation's result if it is a single view."""
    is_single = jax.tree.map(jnp.ndim, views) == jax.tree.map(jnp.ndim, x)
    return jax.tree.map(lambda leaf: leaf[:, :, None], views) if is_single else views


def _check_views(views: Inputs, x: Inputs) -> None:
    example_shapes = jax.tree.map(lambda leaf: leaf.shape[:2] + leaf.shape[3:], views)
    if example_shapes != (expected := jax.tree.map(jnp.shape, x)):
        raise ValueError(
            f"Views must be [batch, domain, views, ...] like x, {expected}, "
            f"not {jax.tree.map(jnp.shape, views)}."
        )


def _counted(present: Array) -> Array:
    """Marks the views that the task's loss counts. An example with none stands in for them all."""
    return present | ~present.any(2, keepdims=True)


def _picked(views: Inputs, index: Array) -> Inputs:
    """Takes the views at each example's own `index`, from [batch, domain, views, ...]."""
    pick = jax.vmap(jax.vmap(lambda row, index: row[index]))
    return jax.tree.map(lambda leaf: pick(leaf, index), views)


@dataclass(frozen=True)
class _RiceLoss:
    """Computes RICE's term of the loss. It is an `ExtraLoss`."""

    task: Task
    config: RiceConfig
    transformations: tuple[Transformation, ...]

    @property
    def hyper(self) -> dict[str, float]:
        share = _SHARE_OF_VIEWS[self.config.supervise]
        hyper = {
            "consistency_weight": self.config.consistency_weight,
            "sharpness": self.config.sharpness,
            "view_supervised_weight": share,
        }
        return hyper | {"supervised_weight": 1 - share} if share else hyper

    @property
    def of_inputs(self) -> dict[int, Transformation]:
        """The transformations that act on the inputs, by their place among all of them."""
        numbered = enumerate(self.transformations)
        return {index: view for index, view in numbered if not isinstance(view, InsideView)}

    def with_views(self, batch: Batch, key: PRNGKeyArray) -> Batch:
        """Returns the batch with its own and the computed views in `views` and `view_mask`."""
        x = batch["x"]
        groups = [(batch["views"], batch.get("view_mask", True))] if "views" in batch else []
        for index, transform in self.of_inputs.items():
            groups.append((_with_view_axis(transform(jax.random.fold_in(key, index), x), x), True))
        if not groups:
            raise ValueError("RICE needs views: pass `views=`, or put 'views' in each batch.")
        masks = []
        for views, mask in groups:
            _check_views(views, x)
            masks.append(jnp.broadcast_to(jnp.asarray(mask, bool), leading_shape(views, 3)))
        present = jnp.concatenate(masks, axis=2) & batch["mask"][..., None]

        def stacked(inputs: Array, *views: Array) -> Array:
            # A missing view is replaced by the example, so padding reaches no batch statistic.
            return where_rows(present, jnp.concatenate(views, axis=2), inputs[:, :, None])

        views = jax.tree.map(stacked, x, *(views for views, _ in groups))
        return {**batch, "views": views, "view_mask": present}

    def drawn_views(self, batch: Batch, key: PRNGKeyArray) -> Batch:
        """Keeps `views_per_example` random views of each example, preferring those present."""
        present, count = batch["view_mask"], self.config.views_per_example
        if not 0 < count < present.shape[2]:
            return batch
        kept = jnp.argsort(jax.random.uniform(key, present.shape) - present, axis=2)[..., :count]
        return {
            **batch,
            "views": _picked(batch["views"], kept),
            "view_mask": _picked(present, kept),
        }

    def compared(self, outputs: Array) -> Array:
        """Returns the outputs as the consistency loss compares them."""
        is_classifier = isinstance(self.task, Classification)
        as_probabilities = is_classifier and self.config.compare == "probabilities"
        return jax.nn.softmax(outputs) if as_probabilities else outputs

    def sampled_outputs(
        self, forward: Forward, batch: Batch, key: PRNGKeyArray, outputs: Array
    ) -> tuple[Array, Array]:
        """Computes the views' outputs one at a time, and again only those that need a gradient.

        Both results hold every view's output. The first has the gradient of each example's worst
        view, which is the maximum's. The second has that of one random view, scaled so that the
        gradient of a mean is unbiased.
        """
        views, present = batch["views"], batch["view_mask"]

        def view_output(index: Array) -> Array:
            view = jax.tree.map(lambda leaf: leaf[:, :, index], views)
            return jax.lax.stop_gradient(forward(view))

        view_outputs = jnp.moveaxis(jax.lax.map(view_output, jnp.arange(present.shape[2])), 0, 2)

        def with_top_gradient(scores: Array, scale: Array | int) -> Array:
            index = jnp.argmax(jnp.where(present, scores, -1), axis=2)
            top = forward(_picked(views, index))
            weights = scale * jax.nn.one_hot(index, present.shape[2], dtype=top.dtype)
            return (
                view_outputs + weights[..., None] * (top - jax.lax.stop_gradient(top))[:, :, None]
            )

        gaps = self.compared(view_outputs) - self.compared(outputs)[:, :, None]
        worst = with_top_gradient(jnp.square(gaps).sum(-1), 1)
        if self.config.supervise == "inputs":
            return worst, view_outputs
        count = _counted(present).sum(2, keepdims=True)
        return worst, with_top_gradient(jax.random.uniform(key, present.shape), count)

    def __call__(
        self, forward: Forward, batch: Batch, key: PRNGKeyArray, hyper: Hyper
    ) -> tuple[Scalar, Metrics]:
        outputs, config = forward(batch["x"]), self.config
        groups = []  # Outputs for the consistency term, those for the task's loss, and their mask.
        if "views" in batch or not self.transformations or self.of_inputs:
            drawing_key = jax.random.fold_in(key, len(self.transformations) + 1)
            viewed = self.drawn_views(self.with_views(batch, key), drawing_key)
            present = viewed["view_mask"]
            if config.maximum == "example" and present.shape[2] > config.all_views_up_to:
                sampling_key = jax.random.fold_in(key, len(self.transformations))
                groups.append(
                    (*self.sampled_outputs(forward, viewed, sampling_key, outputs), present)
                )
            else:
                view_outputs = jax.vmap(forward, in_axes=2, out_axes=2)(viewed["views"])
                groups.append((view_outputs, view_outputs, present))
        for index, view in enumerate(self.transformations):
            if isinstance(view, InsideView):
                change = functools.partial(view.change, jax.random.fold_in(key, index))
                view_outputs = forward(batch["x"], change)[:, :, None]
                groups.append((view_outputs, view_outputs, batch["mask"][..., None]))
        compared, scored, present = (jnp.concatenate(part, 2) for part in zip(*groups, strict=True))
        consistency = consistency_loss(
            flat_rows(self.compared(outputs)),
            flat_rows(self.compared(compared)),
            mask=batch["mask"].ravel(),
            view_mask=flat_rows(present),
            squared=config.squared,
            maximum=config.maximum,
            sharpness=hyper["sharpness"],
        )
        # Each example has equal weight, however many views it has.
        losses = jax.vmap(self.task.loss, in_axes=(2, None), out_axes=2)(scored, batch["y"])
        supervised = masked_mean(jnp.mean(losses, axis=2, where=_counted(present)), batch["mask"])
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
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> term = rice_jax.rice_loss(task=task, views=lambda key, x: x.at[..., -1].set(0))
        >>> algorithm = idag_jax.coral(backbone, task=task, extra_losses=[term])
        >>> "consistency" in idag_jax.fit(algorithm, [batch], log_every=1).history[0]
        True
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
        >>> state = idag_jax.fit(algorithm, [batch]).state
        >>> algorithm.predict(state, batch["x"][:, 0]).shape
        (8, 2)
    """
    term = rice_loss(task=task, config=config, views=views)
    shared["extra_losses"] = (term, *shared.get("extra_losses", ()))
    return erm(backbone, task=task, **shared)
