"""`linear-probe`, `zero-shot` and `auto`'s blend: linear heads, solved with no learning rate."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from idag_jax.core.config import check_fields
from idag_jax.core.contract import Solver, State
from idag_jax.core.spec import SolverSpec
from idag_jax.core.tasks import Classification, Task
from idag_jax.invariance import Children, find_children
from idag_jax.solvers.conformal import calibrate
from idag_jax.solvers.contract import solved
from idag_jax.solvers.linear.selection import ROOT, UNIT, Candidate, choose, forms
from idag_jax.solvers.linear.solver import Penalties, Rows, balanced
from idag_jax.solvers.shortcuts import (
    appraised,
    evidence_of,
    projection_note,
    without_children,
)
from idag_jax.solvers.threads import blas_threads_for

_RIDGES = (1e-2, 1e-3, 1e-4, 1e-5)
_WITH_VIEWS = ((0.1, 0.0), (0.1, 0.5), (0.5, 0.0))  # The consistency, and the views' share.
_ROUNDS = 8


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

    Example:
        >>> idag_jax.ProbeConfig(ridge=1e-3).consistency_weight is None
        True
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


def _probe_path(config: ProbeConfig, views: bool, names: bool) -> list[Candidate]:
    def given(value: float | None, path: tuple[float, ...]) -> tuple[float, ...]:
        return path if value is None else (value,)

    if config.from_class_names and not names:
        raise ValueError("from_class_names needs an image-text backbone's class embeddings.")
    if config.consistency_weight and not views:
        raise ValueError("consistency_weight needs views.")
    grid = itertools.product(
        given(config.consistency_weight, (0.0, 0.1, 0.5) if views else (0.0,)),
        given(config.drift_weight, (0.0, 1.0, 10.0)),
        given(config.ridge, _RIDGES),
    )
    return [Candidate(Penalties(r, d, c), UNIT, config.from_class_names) for c, d, r in grid]


def _portfolio(config: ProbeConfig, views: bool, names: bool) -> list[Candidate]:
    plain = [Penalties(ridge) for ridge in _RIDGES[:3]]
    whitened = [Penalties(0.03), Penalties(3e-3), Penalties(3e-3, 1.0), Penalties(0.03, 10.0)]
    rice = [Penalties(3e-3, 0.0, *each) for each in _WITH_VIEWS if views]
    anchored = [Penalties(math.inf), *plain, *rice] if names else []
    return [
        *(Candidate(each, UNIT, True) for each in anchored),
        *(Candidate(each, UNIT) for each in plain),
        *(Candidate(each, ROOT) for each in whitened + rice),
    ]


def _after_projection(candidates: list[Candidate], rounds: int) -> list[Candidate]:
    """Fits no head to whitened roots, which magnify what is left of a child.

    That would help on every left-out training domain, and so be chosen. A blend also gets the
    weakest ridge, for the weak directions that whitening would have spared.
    """
    weakest = [Candidate(Penalties(_RIDGES[-1]))] if rounds > 1 else []
    return [each._replace(form=UNIT) for each in candidates] + weakest


_MOST_CANDIDATES = 36


def _log_prior(rows: Rows, task: Classification) -> Any:
    """The heads are fitted to balanced classes. This gives back the domains' mean class shares."""
    shares = np.bincount(rows.y, 1 / np.bincount(rows.domain)[rows.domain], task.num_classes)
    shares = np.where(shares > 0, shares * (task.class_weights or 1), 1e-6)
    # Balancing within domains still gives less weight to a class that some of them lack.
    fitted = np.bincount(rows.y, balanced(rows), task.num_classes)
    return np.log(shares / shares.sum() / np.where(fitted > 0, fitted / fitted.max(), 1))


def _predict(state: State, x: Array) -> Array:
    pairs = zip(forms(without_children(state, x)), state.extra["heads"], strict=True)
    return sum(jnp.matmul(z, head[:-1], precision="highest") + head[-1] for z, head in pairs)  # type: ignore[return-value]


def _solved(
    task: Task, find: Callable[[Rows, int], dict[str, Any]], finds_children: bool
) -> Solver:
    def blank(width: int, dtype: Any) -> dict[str, Any]:
        return {
            "heads": jnp.zeros((2, width + 1, task.num_outputs), dtype),
            "candidates": jnp.zeros((_MOST_CANDIDATES, 8), dtype),
            "left_out_loss": jnp.zeros((), dtype),
        }

    def find_in_threads(rows: Rows, seed: int) -> dict[str, Any]:
        with blas_threads_for(rows.x.size):
            return find(rows, seed)

    return solved(task, blank, find_in_threads, _predict, finds_children=finds_children)


def _chosen(
    path: Callable[[ProbeConfig, bool, bool], list[Candidate]],
    rounds: int,
    task: Task,
    config: ProbeConfig,
    embeddings: ArrayLike | None,
) -> Solver:
    names = None if embeddings is None else _kernel(embeddings, task)

    def find(rows: Rows, seed: int) -> dict[str, Any]:
        candidates = path(config, bool(rows.views), names is not None)
        children = find_children(rows.x, rows.y, rows.domain)
        # The class names' embeddings are a head on the features as they are.
        shortcuts = appraised(
            rows, children, children.write, keep=config.keep_shortcuts, standardise=names is None
        )
        if shortcuts.projection.size:
            rows = dataclasses.replace(rows, evidence=evidence_of(children, rows))
            rows, candidates = rows.mapped(shortcuts.removed), _after_projection(candidates, rounds)
        heads, shares, losses, left_out = choose(
            rows, candidates, task.num_outputs, names, config.folds, rounds
        )
        if isinstance(task, Classification):
            heads[UNIT, -1] += (prior := _log_prior(rows, task))
            left_out += prior
        table = np.zeros((_MOST_CANDIDATES, 8))
        for row, each, share, value in zip(table, candidates, shares, losses, strict=False):
            row[:] = *each.penalties, each.form, each.from_names, share, value
        found = {"heads": heads, "candidates": table, "left_out_loss": losses[-1]}
        return found | {
            "conformal": calibrate(left_out, rows.y, rows.domain),
            "shortcuts": shortcuts,
        }

    return _solved(task, find, finds_children=True)


def _kernel(embeddings: ArrayLike, task: Task) -> Any:
    kernel = np.asarray(embeddings, np.float64).T
    if (
        not isinstance(task, Classification)
        or kernel.ndim != 2
        or kernel.shape[1] != task.num_classes
    ):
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
    return _chosen(_probe_path, 1, task, config or ProbeConfig(), class_embeddings)


def blend_of_heads(task: Task, config: ProbeConfig, class_embeddings: ArrayLike | None) -> Solver:
    """Builds `auto` for a backbone's features."""
    return _chosen(_portfolio, _ROUNDS, task, config, class_embeddings)


def zero_shot(*, task: Task, class_embeddings: ArrayLike | None) -> Solver:
    """Classifies features by their likeness to the classes' names, and learns nothing.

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

    def find(rows: Rows, seed: int) -> dict[str, Any]:
        head = np.pad(_kernel(np.asarray(class_embeddings), task), [(0, 1), (0, 0)])
        return {"heads": np.stack([head, 0 * head])}

    return _solved(task, find, finds_children=False)


def _described(row: Any) -> str:
    ridge, drift, consistency, on_views, form, from_names = row[:6]
    if np.isinf(ridge):
        return "zero-shot"
    terms = {"ridge": ridge, "drift": drift, "RICE": consistency, "share on views": on_views}
    words = ["whitened roots"] * (form == ROOT).item() + ["from class names"] * bool(from_names)
    return ", ".join(words + [f"{name} {value:.2g}" for name, value in terms.items() if value])


def children(state: State) -> tuple[Children, bool]:
    return state.extra["shortcuts"].found(state.extra["heads"].shape[1] - 1), True


def report(state: State, columns: list[str], section: str = "probe") -> dict[str, Any]:
    """Lists the candidates with their shares and left-out losses, and tells of any shortcut."""
    rows = [row for row in np.asarray(state.extra["candidates"]) if row[0]]
    found: list[dict[str, Any]] = [
        {"head": _described(r), "share": float(r[6]), "loss": float(r[7])} for r in rows
    ]
    lines = ["Chosen by the loss on left-out training domains:", " share   loss  head"]
    for each in sorted(found, key=lambda each: (-each["share"], each["loss"])):
        lines.append("{share:6.0%} {loss:6.3f}  {head}".format(**each))
    loss = float(state.extra["left_out_loss"])
    lines.append(f"       {loss:6.3f}  the model")
    shortcuts, count = state.extra["shortcuts"], children(state)[0].count
    if count:
        is_kept = not shortcuts.projection.size
        lines.append(projection_note(count, is_kept, "features") + shortcuts.price())
        lines[-1] += f" To use it anyway, set {section}.keep_shortcuts=true." * (not is_kept)
    return {
        "candidates": found,
        "left_out_loss": loss,
        "shortcut_directions": count,
        "shortcut_worth": shortcuts.scores(),
        "summary": "\n".join(lines),
    }


_spec = functools.partial(SolverSpec, config=ProbeConfig, section="probe")
_WEIGHTS = ("ridge", "consistency_weight", "drift_weight", "from_class_names")

LINEAR_PROBE = _spec(name="linear-probe", factory=linear_probe, children=children, report=report)
ZERO_SHOT = _spec(
    name="zero-shot",
    factory=lambda *, config, **others: zero_shot(**others),
    unread=(*_WEIGHTS, "folds", "keep_shortcuts"),
    needs_class_names=True,
)
