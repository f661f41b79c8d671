"""`linear-probe`, `zero-shot` and `auto`'s blend: linear heads, solved with no learning rate."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from idag_jax.core.config import check_fields
from idag_jax.core.contract import Solver, State
from idag_jax.core.spec import SolverSpec
from idag_jax.core.tasks import Classification, Task
from idag_jax.solvers.factory import features, make_solver
from idag_jax.solvers.linear import selection
from idag_jax.solvers.linear.selection import RIDGES, ROOT, UNIT, HeadCandidate
from idag_jax.solvers.objective import Penalties
from idag_jax.solvers.reports import build_report, children_of
from idag_jax.solvers.training_set import Floats, TrainingSet

_WITH_VIEWS = ((0.1, 0.0), (0.1, 0.5), (0.5, 0.0))  # The consistency, and the views' share.
_BLEND_ROUNDS = 8


@dataclass(frozen=True, kw_only=True)
class ProbeConfig:
    """Holds the settings of `linear_probe`. A weight that is None is chosen along a path.

    Attributes:
        ridge: The weight of the squared norm of the kernel, on features of total variance 1.
        consistency_weight: RICE's λ, if the examples have views.
        drift_weight: The weight of the kernel's response to how class means differ by domain.
        from_class_names: Whether the ridge pulls toward `class_embeddings`, and not toward zero.
        folds: With more training domains than this, they are left out in so many groups.
        keep_shortcuts: Whether the head may read the label's children: directions that look like
            its effects, and whose strength differs between the training domains.
    """

    ridge: float | None = None
    consistency_weight: float | None = None
    drift_weight: float | None = 0.0
    from_class_names: bool = False
    folds: int = 4
    keep_shortcuts: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        if self.ridge == 0 or self.folds < 2:
            raise ValueError("ridge must be above 0, and folds at least 2.")


def _probe_candidates(config: ProbeConfig, has_views: bool, has_names: bool) -> list[HeadCandidate]:
    """Lists a head for each combination of the weights that the config leaves open."""
    if config.from_class_names and not has_names:
        raise ValueError("from_class_names needs an image-text backbone's class embeddings.")
    if config.consistency_weight and not has_views:
        raise ValueError("consistency_weight needs views.")
    settings = config.consistency_weight, config.drift_weight, config.ridge
    paths = (0.0, 0.1, 0.5) if has_views else (0.0,), (0.0, 1.0, 10.0), RIDGES
    axes = (path if at is None else (at,) for at, path in zip(settings, paths, strict=True))
    grid = (Penalties(ridge, drift, rice) for rice, drift, ridge in itertools.product(*axes))
    return [HeadCandidate(penalties, UNIT, config.from_class_names) for penalties in grid]


def _auto_candidates(config: ProbeConfig, has_views: bool, has_names: bool) -> list[HeadCandidate]:
    plain = [Penalties(ridge) for ridge in RIDGES[:3]]
    whitened = [Penalties(0.03), Penalties(3e-3), Penalties(3e-3, 1.0), Penalties(0.03, 10.0)]
    rice = [Penalties(3e-3, 0.0, *weights) for weights in _WITH_VIEWS if has_views]
    from_names = [Penalties(math.inf), *plain, *rice] if has_names else []
    return [
        *(HeadCandidate(penalties, UNIT, True) for penalties in from_names),
        *(HeadCandidate(penalties, UNIT) for penalties in plain),
        *(HeadCandidate(penalties, ROOT) for penalties in whitened + rice),
    ]


def _predict(state: State, x: Array) -> Array:
    pairs = zip(selection.forms(features(state, x)), state.extra["heads"], strict=True)
    return sum(jnp.matmul(z, head[:-1], precision="highest") + head[-1] for z, head in pairs)  # type: ignore[return-value]


def _head_solver(task: Task, fit: Callable[[TrainingSet, int], dict[str, Any]]) -> Solver:
    def unsolved(width: int, dtype: Any) -> dict[str, Any]:
        return {
            "heads": np.zeros((2, width + 1, task.num_outputs), dtype),
            "candidates": np.zeros(selection.CANDIDATE_TABLE_SHAPE, dtype),
            "left_out_loss": np.zeros((), dtype),
        }

    return make_solver(task, unsolved, fit, _predict, "blas")


def _cross_validated(
    list_candidates: Callable[[ProbeConfig, bool, bool], list[HeadCandidate]],
    rounds: int,
    task: Task,
    config: ProbeConfig,
    embeddings: ArrayLike | None,
) -> Solver:
    """Builds a solver that blends heads over `rounds`, by their loss on left-out domains."""
    class_kernel = None if embeddings is None else _class_kernel(embeddings, task)

    def fit(data: TrainingSet, seed: int) -> dict[str, Any]:
        candidates = list_candidates(config, bool(data.views), class_kernel is not None)
        return selection.select_heads(
            data, task, candidates, class_kernel, config.folds, rounds, config.keep_shortcuts
        )

    return _head_solver(task, fit)


def _class_kernel(embeddings: ArrayLike | None, task: Task) -> Floats:
    kernel = np.asarray(embeddings, np.float64).T
    if not isinstance(task, Classification) or kernel.shape[1:] != (task.num_classes,):
        raise ValueError("class_embeddings must have a row for each class.")
    return kernel


def linear_probe(
    *, task: Task, config: ProbeConfig | None = None, class_embeddings: ArrayLike | None = None
) -> Solver:
    """Solves a regularised linear head on fixed features, with RICE's term if there are views.

    It minimises `loss + ridge/2·‖W − W₀‖² + drift/2·tr(WᵀΣW) + λ·mean max_T ‖Wᵀ(x − T(x))‖` on
    features of unit length, where Σ is the covariance of the class means between domains. Weights
    that are not given are chosen by leaving out each training domain in turn. The label's children
    are left out first. `fit` solves it on its `full_pass`, or else on its batches.

    Args:
        task: `Classification(n)` or `Regression()`.
        config: The weights, or None for each that is to be chosen.
        class_embeddings: [classes, features], the W₀ of `from_class_names`. See `zero_shot`.

    Returns:
        A `Solver` whose inputs are the features.

    Example:
        >>> probe = idag_jax.linear_probe(task=idag_jax.Classification(2))
        >>> probe.predict(idag_jax.fit(probe, [batch]).state, batch["x"][:, 0]).shape
        (8, 2)
    """
    return _cross_validated(_probe_candidates, 1, task, config or ProbeConfig(), class_embeddings)


def blend_of_heads(task: Task, config: ProbeConfig, class_embeddings: ArrayLike | None) -> Solver:
    """Builds `auto` for a backbone's features."""
    return _cross_validated(_auto_candidates, _BLEND_ROUNDS, task, config, class_embeddings)


def zero_shot(*, task: Task, class_embeddings: ArrayLike | None) -> Solver:
    """Classifies features by their similarity to the classes' names, and learns nothing.

    The logit of class c is `class_embeddings[c] · x / ‖x‖`.

    Args:
        task: `Classification(n)`.
        class_embeddings: [classes, features], each class's text embedding at unit length, times
            the model's logit scale. It may be None only to predict from a stored state.

    Returns:
        A `Solver` that is used like `linear_probe`'s.

    Example:
        >>> task = idag_jax.Classification(2)
        >>> named = idag_jax.zero_shot(task=task, class_embeddings=np.eye(2, 5))
        >>> named.predict(idag_jax.fit(named, [batch]).state, 2 * np.eye(5)[1:2]).tolist()
        [[0.0, 1.0]]
    """

    def fit(data: TrainingSet, seed: int) -> dict[str, Any]:
        head = np.pad(_class_kernel(class_embeddings, task), [(0, 1), (0, 0)])
        return {"heads": np.stack([head, 0 * head])}

    return replace(_head_solver(task, fit), children=None)


def _describe_head(row: list[float]) -> str:
    """Names the head in a row of `state.extra["candidates"]`."""
    ridge, drift, consistency, on_views, form, from_names = row[:6]
    if math.isinf(ridge):
        return "zero-shot"
    terms = {"ridge": ridge, "drift": drift, "RICE": consistency, "share on views": on_views}
    words = ["whitened roots"] * (form == ROOT) + ["from class names"] * bool(from_names)
    return ", ".join(words + [f"{name} {value:.2g}" for name, value in terms.items() if value])


def report(state: State, columns: list[str], section: str = "probe") -> dict[str, Any]:
    """Reports the heads with their shares and left-out losses. See `build_report`."""
    rows = [row for row in state.extra["candidates"].tolist() if row[0]]
    heads = [{"head": _describe_head(row), "share": row[6], "loss": row[7]} for row in rows]
    return build_report(state, columns, section, heads, float(state.extra["left_out_loss"]))


LINEAR_PROBE = SolverSpec(
    name="linear-probe",
    factory=linear_probe,
    config=ProbeConfig,
    section="probe",
    children=children_of,
    report=report,
)
ZERO_SHOT = SolverSpec(
    name="zero-shot",
    factory=lambda *, config, **others: zero_shot(**others),
    config=ProbeConfig,
    section="probe",
    unread=tuple(field.name for field in fields(ProbeConfig)),
    needs_class_names=True,
)
