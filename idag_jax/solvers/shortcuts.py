"""What `auto` and `linear-probe` keep of the label's children, and what they say of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from idag_jax.core.contract import State
from idag_jax.invariance.children import BLUR, Children, are_additive, no_children
from idag_jax.invariance.heterogeneity import averaging
from idag_jax.invariance.moments import sum_rows
from idag_jax.solvers.linear.solver import Floats, Penalties, Rows, balanced, solve

_NONE = np.zeros(0, np.float32)
_LEAST_SPREAD = 0.1  # Of the median, so that a feature that is nearly dead stays small.
_DRAWS = 4000  # Of a domain's rows, for their evidence.
_FOLDS = 3
_MOST_ROWS = 10_000


class Shortcuts(NamedTuple):
    """Holds `state.extra["shortcuts"]`. Where no child was found, every array is empty."""

    children: Children = Children(*[_NONE] * len(Children._fields))
    projection: Any = _NONE
    """[2, features, children]: the `read` and the `write` that project children out, if any."""
    scales: Any = _NONE
    """[features]: the factors that then standardise the features, if they are standardised."""
    worth: Any = _NONE
    """A linear model's score on held-out training rows: with the children, and without."""
    is_accuracy: Any = _NONE
    """[1]: 0 if that score is R²."""

    def values(self, x: Any) -> Any:
        """Maps [rows, features] to [rows, children]."""
        if not self.children.read.size:
            return x[:, :0]
        with jax.default_matmul_precision("highest"):
            return self.children.values(x)

    def removed(self, x: Any) -> Any:
        """Gives the features that the model reads, in NumPy or JAX."""
        if not self.projection.size:
            return x
        with jax.default_matmul_precision("highest"):
            centred = x - self.children.centre
            moves = centred @ self.projection[0] @ self.projection[1].T
        return (centred - moves) * self.scales if self.scales.size else x - moves

    def found(self, width: int) -> Children:
        """Gives the children in NumPy, with the shapes that `Children` describes."""
        if not self.children.read.size:
            return no_children(width, 0)
        return Children(*map(np.asarray, self.children))

    def scores(self) -> dict[str, Any] | None:
        """Gives `worth` as a report's entry."""
        if not self.worth.size:
            return None
        kept, lost = np.asarray(self.worth).tolist()
        return {"score": "accuracy" if self.is_accuracy[0] else "r2", "with": kept, "without": lost}

    def price(self) -> str:
        """Says what the children are worth, as a sentence that follows another."""
        if not self.worth.size:
            return ""
        name, style = ("an accuracy", ".1%") if self.is_accuracy[0] else ("an R²", ".2f")
        kept, lost = np.asarray(self.worth).tolist()
        return (
            f" On held-out rows of the training domains, a linear model has {name} of "
            f"{kept:{style}} with it, and {lost:{style}} without."
        )


def _held_out_score(x: Floats, y: Any) -> float:
    """Cross-validates a shrunken linear discriminant's accuracy, or a ridge regression's R²."""
    x = (x - x.mean(0)) / np.maximum(x.std(0), 1e-6 * x.std(0).max() + 1e-30)
    ridge, predicted = (1e-3 + x.shape[1] / len(x)) * np.eye(x.shape[1]), np.zeros_like(y)
    for held in (np.arange(len(y)) % _FOLDS == fold for fold in range(_FOLDS)):
        seen, label = x[~held], y[~held]
        if y.dtype.kind == "f":
            cross = seen.T @ (label - label.mean()) / len(seen)
            slopes = np.linalg.solve(seen.T @ seen / len(seen) + ridge, cross)
            predicted[held] = x[held] @ slopes + label.mean()
        else:
            classes, label, counts = np.unique(label, return_inverse=True, return_counts=True)
            means = averaging(label) @ seen
            noise = seen - means[label].astype(x.dtype)
            slopes = np.linalg.solve(noise.T @ noise / len(seen) + ridge, means.T)
            logits = x[held] @ slopes - np.sum(means * slopes.T, 1) / 2 + np.log(counts)
            predicted[held] = classes[logits.argmax(1)]
    if y.dtype.kind == "f":
        return float(1 - np.mean((predicted - y) ** 2) / y.var())
    return float(np.mean(predicted == y))


def appraised(
    rows: Rows,
    children: Children,
    moves: Floats,
    *,
    keep: bool,
    standardise: bool = False,
    columns: Any = slice(None),
) -> Shortcuts:
    """Measures what is lost by projecting out `moves`, and by then reading only some columns.

    `moves` is part of `children.write`. The projection is orthogonal in standardised features: one
    along `children.read` would add that estimate's noise to every feature, and mislead a ridge.
    """
    if not children.count:
        return Shortcuts()
    spreads = np.maximum(rows.x.std(0), _LEAST_SPREAD * np.median(rows.x.std(0)))
    scales = 1 / np.where(spreads > 0, spreads, 1)[:, None]
    axes = np.linalg.qr(moves * scales)[0]
    projection = np.stack([axes * scales, axes / scales]) if moves.size else _NONE
    found = Shortcuts(children, projection, scales[:, 0] if standardise else _NONE)
    found = jax.tree.map(lambda part: part.astype(np.promote_types(rows.x.dtype, "f")), found)
    sample = np.random.default_rng(0).permutation(len(rows.y))[:_MOST_ROWS]
    x, y = rows.x[sample], rows.y[sample]
    worth = [_held_out_score(each, y) for each in (x, found.removed(x)[:, columns])]
    used = Shortcuts(found.children) if keep else found
    return used._replace(
        worth=np.array(worth, "f"), is_accuracy=np.array([y.dtype.kind != "f"], "f")
    )


def evidence_of(children: Children, rows: Rows) -> Floats | None:
    """Gives `log p(children | class, domain)` for each row and class, up to a constant.

    Projection leaves much of a child that copies the label. Added to a head's logits, this keeps
    the head from using what is left. It is None where projection is enough.
    """
    if rows.y.dtype.kind == "f" or are_additive(children, *sum_rows(rows.x, rows.y, rows.domain)):
        return None
    values, rng = children.values(rows.x), np.random.default_rng(0)
    evidence = np.zeros((len(rows.y), rows.y.max() + 1))
    for own in (np.flatnonzero(rows.domain == each) for each in range(rows.domain.max() + 1)):
        drawn = np.resize(rng.permutation(own), _DRAWS)
        blurred = values[drawn] + BLUR * rng.normal(size=(_DRAWS, children.count))
        sample = Rows(blurred, rows.y[drawn], np.zeros(_DRAWS, int))
        zero = np.zeros((children.count, evidence.shape[1]))
        head = solve(sample, balanced(sample), Penalties(0.25 / len(own)), zero)
        evidence[own] = (values[own] @ head[:-1] + head[-1]) * np.isin(
            np.arange(len(head.T)), sample.y
        )
    return evidence


def child_values(state: State, x: Array) -> Array:
    """Is `Solver.children`."""
    return state.extra["shortcuts"].values(jax.lax.collapse(jnp.asarray(x), 1))


def without_children(state: State, x: Array) -> Array:
    return state.extra["shortcuts"].removed(jax.lax.collapse(jnp.asarray(x), 1))


def projection_note(count: int, is_kept: bool, space: str) -> str:
    """Says that so many directions in the features or the columns are shortcuts."""
    what = f"{count} directions in the {space}" if count > 1 else f"a direction in the {space}"
    return (
        f"{'Kept, though a likely' if is_kept else 'Left out as a'} shortcut: {what}. It follows "
        "the label more strongly in some domains than in others, so it may fail or reverse in the "
        "next."
    )
