"""Finds shortcuts, the label's children whose strength differs between domains, and removes them.

In a backbone's features they are directions, which are projected out. In a table, single columns
are dropped first.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from idag_jax.invariance.children import CHILD_NOISE, Children, are_additive, find_children
from idag_jax.invariance.columns import as_children, shortcut_columns
from idag_jax.invariance.covariances import Flags, within_domains
from idag_jax.invariance.heterogeneity import group_mean_matrix
from idag_jax.invariance.moments import grouped_moments, label_columns, sum_rows
from idag_jax.invariance.parents import child_columns
from idag_jax.solvers.folds import in_largest_domains
from idag_jax.solvers.lbfgs import Status
from idag_jax.solvers.objective import Penalties, fit_head
from idag_jax.solvers.training_set import Floats, Labels, TrainingSet, is_regression, outlier_bounds

_EMPTY = np.zeros(0, np.float32)
_MIN_SPREAD = 0.1  # Of the median, so that a feature that is nearly dead stays small.
_EVIDENCE_DRAWS = 4000  # For each domain.
_FOLDS = 3
_MAX_SCORED_ROWS = 10_000
_MAX_TESTED_ROWS = 50_000
_MAX_PRODUCTS = 2**22  # Domains × features². In a larger table, children are always projected out.


class Shortcuts(NamedTuple):
    """Holds `state.extra["shortcuts"]`. Where no child was found, every array is empty."""

    children: Children = Children(*[_EMPTY] * len(Children._fields))
    projection: Any = _EMPTY
    """[2, features, children]: the `read` and the `write` that project children out, if any."""
    scales: Any = _EMPTY
    """[features]: the factors that then standardise the features, if they are standardised."""
    worth: Any = _EMPTY
    """A linear model's score on held-out training rows: with the children, and without."""
    is_accuracy: Any = _EMPTY
    """[1]: 0 if that score is R²."""

    def values(self, x: Any) -> Any:
        """Maps [rows, features] to the children's values, [rows, children]."""
        with jax.default_matmul_precision("highest"):
            return self.children.values(x) if self.children.read.size else x[:, :0]

    def remove(self, x: Any) -> Any:
        """Projects the children out of [rows, features], in NumPy or JAX."""
        if not self.projection.size:
            return x
        with jax.default_matmul_precision("highest"):
            centred = x - self.children.centre
            part = centred @ self.projection[0] @ self.projection[1].T
        return (centred - part) * self.scales if self.scales.size else x - part


def _held_out_score(x: Floats, y: Labels) -> float:
    """Cross-validates a shrunken linear discriminant's accuracy, or a ridge regression's R²."""
    x = (x - x.mean(0)) / np.maximum(x.std(0), 1e-6 * x.std(0).max() + 1e-30)
    ridge, predicted = (1e-3 + x.shape[1] / len(x)) * np.eye(x.shape[1]), np.zeros_like(y)
    for held in (np.arange(len(y)) % _FOLDS == fold for fold in range(_FOLDS)):
        train, label = x[~held], y[~held]
        if is_regression(y):
            cross = train.T @ (label - label.mean()) / len(train)
            slopes = np.linalg.solve(train.T @ train / len(train) + ridge, cross)
            predicted[held] = x[held] @ slopes + label.mean()
        else:
            classes, label, counts = np.unique(label, return_inverse=True, return_counts=True)
            means = group_mean_matrix(label) @ train
            noise = train - means[label].astype(x.dtype)
            slopes = np.linalg.solve(noise.T @ noise / len(train) + ridge, means.T)
            logits = x[held] @ slopes - np.sum(means * slopes.T, 1) / 2 + np.log(counts)
            predicted[held] = classes[logits.argmax(1)]
    if is_regression(y):
        return float(1 - np.mean((predicted - y) ** 2) / y.var())
    return float(np.mean(predicted == y))


def _build_shortcuts(
    data: TrainingSet,
    children: Children,
    directions: Floats,
    keep: bool,
    standardise: bool = False,
    read: Any = slice(None),
) -> Shortcuts:
    """Builds the projection that removes `directions`, and measures what a model loses by it.

    `directions` is part of `children.write`, and `read` picks the features that then remain. The
    projection is orthogonal in standardised features: one along `children.read` would add that
    estimate's noise to every feature, and mislead a ridge.
    """
    if not children.count:
        return Shortcuts()
    spreads = np.maximum(data.x.std(0), _MIN_SPREAD * np.median(data.x.std(0)))
    scales = 1 / np.where(spreads > 0, spreads, 1)[:, None]
    axes = np.linalg.qr(directions * scales)[0]
    projection = np.stack([axes * scales, axes / scales]) if directions.size else _EMPTY
    shortcuts = Shortcuts(children, projection, scales[:, 0] if standardise else _EMPTY)
    shortcuts = jax.tree.map(lambda a: a.astype(np.promote_types(data.x.dtype, "f")), shortcuts)
    sample = np.random.default_rng(0).permutation(len(data.y))[:_MAX_SCORED_ROWS]
    x, y = data.x[sample], data.y[sample]
    worth = [_held_out_score(inputs, y) for inputs in (x, shortcuts.remove(x)[:, read])]
    return (Shortcuts(shortcuts.children) if keep else shortcuts)._replace(
        worth=np.array(worth, "f"), is_accuracy=np.array([not is_regression(y)], "f")
    )


def child_evidence(children: Children, data: TrainingSet) -> tuple[Floats | None, list[Status]]:
    """Estimates `log p(children | class, domain)` for each row and class, up to a constant.

    Projection leaves much of a child that copies the label. Added to a head's logits, this keeps
    the head from using what is left. It is None where projection is enough.
    """
    if is_regression(data.y) or are_additive(children, *sum_rows(data.x, data.y, data.domain)):
        return None, []
    values, rng, classes = children.values(data.x), np.random.default_rng(0), data.y.max() + 1
    evidence, statuses = np.zeros((len(data.y), classes)), []
    for rows in (np.flatnonzero(data.domain == number) for number in range(data.domain.max() + 1)):
        drawn = np.resize(rng.permutation(rows), _EVIDENCE_DRAWS)
        blurred = values[drawn] + CHILD_NOISE * rng.normal(size=(len(drawn), children.count))
        sample = TrainingSet(blurred, data.y[drawn], np.zeros(len(drawn), int))
        start = np.zeros((children.count + 1, classes))
        head, status = fit_head(sample, Penalties(0.25 / len(rows)), start)
        evidence[rows] = (values[rows] @ head[:-1] + head[-1]) * np.isin(range(classes), sample.y)
        statuses.append(status)
    return evidence, statuses


def remove_feature_shortcuts(
    data: TrainingSet, keep: bool, standardise: bool
) -> tuple[TrainingSet, Shortcuts, list[Status]]:
    """Finds the shortcuts in a backbone's features, and unless `keep` projects them out."""
    children = find_children(data.x, data.y, data.domain)
    shortcuts = _build_shortcuts(data, children, children.write, keep, standardise)
    if not shortcuts.projection.size:
        return data, shortcuts, []
    evidence, statuses = child_evidence(children, data)
    return data.map_features(shortcuts.remove)._replace(offsets=evidence), shortcuts, statuses


def _children_among(data: TrainingSet, features: Flags) -> tuple[Children, Flags]:
    """Finds the children in some of a table's features, and marks any few that carry them."""
    x, domains = data.x[:, features], data.domain.max() + 1
    children, carries = find_children(x, data.y, data.domain), np.zeros_like(features)
    if children.count and domains * x.shape[1] ** 2 <= _MAX_PRODUCTS:
        label = label_columns(data.y)
        by_domain = grouped_moments(x - children.centre, label, data.domain, domains)
        covariances = within_domains(by_domain.total(0), by_domain.counts, by_domain.means)
        carries[features] = child_columns(children, by_domain, covariances)
    read, write, loadings = full_width = np.zeros((3, len(features), children.count))
    full_width[:, features] = children[1:4]
    return Children(data.x.mean(0), read, write, loadings, children.strengths), carries


def find_table_shortcuts(
    data: TrainingSet, columns: NDArray[np.integer], keep: bool = False
) -> tuple[Flags, Shortcuts]:
    """Marks a table's features to drop, and returns all the children, with those to project out.

    `columns` numbers the column that each feature comes from. A column is dropped as a whole. The
    tests run on a sample that has no outlying target, and whose features are clipped.
    """
    is_inlier = (data.y == data.y.clip(*outlier_bounds(data.y))) | (not is_regression(data.y))
    rows = np.flatnonzero(is_inlier & in_largest_domains(data.domain))
    sample = data.select(rows := np.random.default_rng(0).permutation(rows)[:_MAX_TESTED_ROWS])
    x = np.column_stack([values.clip(*outlier_bounds(values, 2)) for values in sample.x.T])
    sample = sample._replace(x=x)

    alone = shortcut_columns(x, sample.y, sample.domain, columns)
    mixed, carries = _children_among(sample, ~alone)
    carries &= not np.isin(columns, columns[alone | carries]).all()
    dropped = np.isin(columns, columns[alone | carries])
    masks = [columns == column for column in np.unique(columns[alone])]
    single = as_children(x, sample.y, sample.domain, masks)
    read, write, loadings, in_sample = map(np.hstack, zip(single[1:], mixed[1:], strict=True))
    strengths = np.zeros((data.domain.max() + 1, read.shape[1]))
    strengths[np.unique(data.domain[rows])] = in_sample
    children = Children(mixed.centre, read, write, loadings, strengths)
    directions = mixed.write[:, :0] if carries.any() else mixed.write
    return dropped, _build_shortcuts(sample, children, directions, keep, read=~dropped)
