"""Orients the label's edges: finds its children, and keeps the network from using them.

In vector inputs they are found before the first step, and projected out. Other inputs show them
only in a network's features, so a copy of that network is kept to read them. Unless the projection
leaves nothing of them, training adds their evidence to the logits. Predictions never use it.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Scalar

from idag_jax.algorithms.idag.evidence import Evidence, dependence_on_children, init_evidence
from idag_jax.core.batches import as_arrays, flat_rows, is_vectors, with_mask
from idag_jax.core.contract import Algorithm, Batch, Inputs, Refitting, State
from idag_jax.core.method import Method
from idag_jax.core.model import MAX_FEATURES
from idag_jax.core.step import Features, copy_of_network, inference_features
from idag_jax.core.tasks import Classification
from idag_jax.invariance.children import (
    CHILD_NOISE,
    MAX_CHILDREN,
    Children,
    Thresholds,
    are_additive,
    children_from_sums,
    no_children,
)
from idag_jax.invariance.moments import (
    Basis,
    Sums,
    assign_folds_by_hash,
    empty_basis,
    principal_basis,
    sum_batch,
)

_FIRST_STEPS = 200  # By then a network has learned any shortcut, and memorised nothing.


class Orientation(NamedTuple):
    """Holds the search for the children and its result. It is `state.extra["orientation"]`."""

    passes_left: Scalar
    basis: Basis
    children: Children
    explains: Bool[Array, ""]
    """Whether training explains the children away. Projecting them out may be enough."""
    reader: Any = None
    """The network whose features hold the children, or None if they are in the inputs."""
    evidence: Evidence | None = None


def children_of(state: State) -> tuple[Children, bool]:
    """Returns the children, and whether they are directions in the inputs."""
    if (orientation := state.extra.get("orientation")) is None:
        return no_children(0, 0), False
    return orientation.children, orientation.reader is None


def _with_orientation(state: State, orientation: Orientation) -> State:
    return state.replace(extra=state.extra | {"orientation": orientation})


def _spreads(children: Children) -> Array:
    """Returns each child's standard deviation over all the domains and classes."""
    return jnp.sqrt(1 + jnp.square(children.strengths).mean(0))


def typed_like(new: Any, old: Any) -> Any:
    return jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), new, old)


class Orienting(Method):
    """The base of a method that can look for the label's children."""

    @property
    def orients(self) -> bool:
        return True

    @property
    def refit_every(self) -> int:
        return _FIRST_STEPS

    def thresholds(self, state: State) -> Thresholds:
        return Thresholds()

    def start(self, state: State, batch: Batch, features: Features) -> State:
        """Adds the empty orientation.

        A method that does not orient gets it too, so that it rounds like one that finds no child.
        """
        x, (_, domains, width), dtype = flat_rows(batch["x"]), features.shape, features.dtype
        in_inputs = is_vectors(x) and x.shape[1] <= MAX_FEATURES
        width = x.shape[1] if in_inputs else width
        blank = empty_basis(width, domains), no_children(width, domains).padded()
        basis, children = jax.tree.map(lambda zeros: jnp.asarray(zeros, dtype), blank)
        passes = 2 if self.orients and domains > 1 else 0
        orientation = Orientation(jnp.int32(passes), basis, children, jnp.array(False))
        if not in_inputs:
            orientation = orientation._replace(reader=copy_of_network(state))
        if isinstance(self.task, Classification):
            even = jnp.full((domains, self.task.num_classes), 1 / self.task.num_classes, dtype)
            orientation = orientation._replace(
                evidence=init_evidence(self.step_key(state), MAX_CHILDREN, even)
            )
        return _with_orientation(state, orientation)

    def cleaned(self, state: State, x: Inputs) -> Inputs:
        children, in_inputs = children_of(state)
        if not in_inputs:
            return x
        known = jnp.where(x == x, x, children.centre)  # A backbone may fill in a NaN itself.
        with jax.default_matmul_precision("highest"):
            moves = children.values(known) @ children.write.T
        return x - moves.astype(x.dtype if is_vectors(x) else moves.dtype)

    def child_values(self, state: State, x: Inputs) -> Array:
        orientation, x = state.extra["orientation"], as_arrays(x)
        features = (
            x
            if orientation.reader is None
            else inference_features(self.network, state.replace(**orientation.reader), x)
        )
        with jax.default_matmul_precision("highest"):
            return orientation.children.values(features)

    def explains(self, state: State) -> Bool[Array, ""]:
        orientation = state.extra.get("orientation")
        return jnp.array(False) if orientation is None else orientation.explains

    def explained(self, state: State, batch: Batch) -> tuple[Array | float, dict[str, Any]]:
        """Returns the children's evidence, to add to the logits, and the next `state.extra`."""
        orientation = state.extra.get("orientation")
        if orientation is None or orientation.evidence is None:
            return 0.0, state.extra
        rows, like = batch["mask"].shape, orientation.evidence.log_shares

        def with_children() -> tuple[Array, Evidence]:
            values = self.child_values(state, flat_rows(batch["x"])).reshape(*rows, -1)
            blurred = values + CHILD_NOISE * jax.random.normal(
                self.step_key(state), values.shape, like.dtype
            )
            scaled, blurred = (
                values / _spreads(orientation.children),
                blurred / _spreads(orientation.children),
            )
            return orientation.evidence(scaled), orientation.evidence.updated(blurred, batch)

        def without() -> tuple[Array, Evidence]:
            return jnp.zeros((*rows, like.shape[1]), like.dtype), orientation.evidence

        logits, evidence = jax.lax.cond(self.explains(state), with_children, without)
        return logits, state.extra | {"orientation": orientation._replace(evidence=evidence)}

    def dependence(self, state: State, outputs: Array, batch: Batch) -> Scalar | float:
        """Returns a regression's penalty for using children that are in a network's features."""
        orientation = state.extra.get("orientation")
        if orientation is None or orientation.reader is None or orientation.evidence is not None:
            return 0.0
        shape, strengths = (*batch["mask"].shape, MAX_CHILDREN), orientation.children.strengths
        values = jax.lax.cond(
            self.explains(state),
            lambda: self.child_values(state, flat_rows(batch["x"])).reshape(shape),
            lambda: jnp.zeros(shape, strengths.dtype),
        )
        return dependence_on_children(outputs, values, strengths, batch)

    def predict(self, state: State, x: Inputs) -> Array:
        outputs = super().predict(state, x)
        if "validating" in state.extra and (evidence := state.extra["orientation"].evidence):
            values = self.child_values(state, x) / _spreads(children_of(state)[0])
            return outputs + evidence.in_any_domain(values)
        return outputs

    def for_validation(self, state: State) -> State:
        """Adds the evidence to predictions. Without it, validation would reward the shortcut."""
        explains = self.explains(state)
        if isinstance(explains, jax.core.Tracer) or explains:
            return state.replace(extra=state.extra | {"validating": ()})
        return state

    def refit_due(self, state: State) -> Bool[Array, ""]:
        orientation, every = state.extra["orientation"], self.refit_every
        first = 0 if orientation.reader is None else every * math.ceil(_FIRST_STEPS / every)
        return (orientation.passes_left > 0) & (state.step >= first)

    def summarize(self, state: State, batch: Batch) -> Any:
        orientation, batch = state.extra["orientation"], with_mask(batch)
        x, rows, dtype = flat_rows(batch["x"]), batch["mask"].shape, orientation.basis.centre.dtype
        features = (
            x.astype(dtype)
            if orientation.reader is None
            else inference_features(self.network, state, x)
        )
        if isinstance(self.task, Classification):
            label = jax.nn.one_hot(batch["y"], self.task.num_classes, dtype=dtype)
        else:
            label = batch["y"].reshape(*rows, 1).astype(dtype)
        fold = assign_folds_by_hash(x, flat_rows(label), batch["mask"].ravel()).reshape(rows)
        return sum_batch(orientation.basis, features.reshape(*rows, -1), label, batch["mask"], fold)

    def refit(self, state: State, sums: Any) -> State:
        """Computes the basis after the first pass, and the children after the second, in NumPy."""
        if not self.refit_due(state):
            return state
        orientation, sums = (
            state.extra["orientation"],
            jax.tree.map(lambda s: np.asarray(s, float), sums),
        )
        orientation = orientation._replace(passes_left=np.asarray(orientation.passes_left - 1))
        if orientation.passes_left:
            basis = typed_like(principal_basis(sums.pooled, orientation.basis), orientation.basis)
            return _with_orientation(state, orientation._replace(basis=basis))
        children = children_from_sums(orientation.basis, sums, self.thresholds(state))
        return (
            self.without(_with_orientation(state, orientation), children, sums)
            if children.count
            else _with_orientation(state, orientation)
        )

    def without(self, state: State, children: Children, sums: Sums) -> State:
        """Returns a state that trains and predicts without these children."""
        orientation = state.extra["orientation"]
        orientation = orientation._replace(
            children=typed_like(children.padded(), orientation.children)
        )
        if orientation.reader is not None:
            orientation = orientation._replace(reader=copy_of_network(state))
        is_whole = orientation.reader is None and (
            not orientation.evidence or are_additive(children, orientation.basis, sums)
        )
        orientation = orientation._replace(explains=jnp.array(not is_whole))
        if orientation.evidence is not None:
            counts = sums.by_fold.label_squares.sum(1) + 0.5
            shares = jnp.asarray(
                counts / counts.sum(1, keepdims=True), orientation.basis.centre.dtype
            )
            orientation = orientation._replace(
                evidence=init_evidence(self.step_key(state), MAX_CHILDREN, shares)
            )
        return _with_orientation(state, orientation)

    def extend(self, algorithm: Algorithm) -> Algorithm:
        if not self.orients:
            return algorithm
        refitting = Refitting(
            summarize=self.summarize,
            refit=self.refit,
            every=self.refit_every,
            is_due=self.refit_due,
            for_validation=self.for_validation,
        )
        return dataclasses.replace(algorithm, refitting=refitting, children=self.child_values)
