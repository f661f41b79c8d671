"""`idag-inputs`: a DAG over the inputs is solved first; the network sees the label's ancestors."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from idag_jax import dag
from idag_jax.algorithms.idag.input_graph import InputGraph, Verdict, solve_graph, unsolved
from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Batch, Refitting, State
from idag_jax.core.method import Method
from idag_jax.core.model import MAX_FEATURES, Backbone, Featurizer
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared, batch_features
from idag_jax.core.tasks import Classification, Task
from idag_jax.invariance import Thresholds, moments
from idag_jax.invariance.children import children_from_sums
from idag_jax.invariance.covariances import projected, within_domains

_MOST_PRODUCTS = 2**24  # Within this, one pass sums each domain's products of all the inputs.
_MOST_NAMED = 10


@dataclass(frozen=True, kw_only=True)
class InputsConfig(ErmConfig):
    """Holds the settings of `idag_inputs`. It also has the fields of `ErmConfig`.

    Attributes:
        noise_margin: A child's slopes must vary this many times as much as they would by chance.
        least_variation: The least variance of its slopes between domains. See `Thresholds`.
        least_reliance: The share of the signal that the children must hold, to be left out.
        slope_margin: How many standard errors from zero a parent's slope must be. With 0, every
            node that is not a child of the label is a parent.
    """

    noise_margin: float = 2.0
    least_variation: float = 0.01
    least_reliance: float = 0.0
    slope_margin: float = 3.0


def _as_arrays(graph: InputGraph, dtype: Any) -> dict[str, Array]:
    arrays = {name: jnp.asarray(value, dtype) for name, value in graph._asdict().items()}
    return arrays | {"verdict": jnp.asarray(int(graph.verdict), jnp.int32)}


def _solved(state: State) -> InputGraph:
    return InputGraph(**state.model_state["inputs"]["graph"])


def _with_graph(state: State, graph: InputGraph) -> State:
    arrays = _as_arrays(graph, _solved(state).mask.dtype)
    h = dag.acyclicity(arrays["adjacency"]).astype(state.extra["h"].dtype)
    model_state = state.model_state | {"inputs": {"graph": arrays}}
    return state.replace(model_state=model_state, extra=state.extra | {"h": h})


def _is_unsolved(state: State) -> Array:
    return _solved(state).verdict == Verdict.UNSOLVED  # type: ignore[return-value]


def _takes_one_pass(width: int, domains: int) -> bool:
    return domains * moments.FOLDS * width**2 <= _MOST_PRODUCTS


class _Network(Featurizer):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        if getattr(x, "ndim", None) != 2:
            shape = jax.tree.map(lambda leaf: leaf.shape[1:], x)
            raise ValueError(
                f"idag-inputs takes tables and vectors, not examples of shape {shape}. "
                "For images, use a frozen backbone."
            )
        if x.shape[1] > MAX_FEATURES:
            raise ValueError(
                f"idag-inputs takes {MAX_FEATURES:,} inputs at most, not {x.shape[1]:,}."
            )
        dtype = jnp.promote_types(x.dtype, jnp.float32)
        graph = self.variable("inputs", "graph", lambda: _as_arrays(unsolved(x.shape[1]), dtype))
        centre, basis, mask = (graph.value[name] for name in ("centre", "basis", "mask"))
        return super().__call__(jnp.matmul(x - centre, basis, precision="highest") * mask, train)


class _Inputs(Method):
    featurizer = _Network

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        return super().init(key, features)[0], {"h": jnp.zeros((), features.dtype)}

    def first_state(self, state: State) -> State:
        """Makes room for the basis that the first of two passes finds."""
        centre = _solved(state).centre
        basis = moments.empty_basis(len(centre), 1)
        notes = {"basis": jax.tree.map(lambda part: jnp.asarray(part, centre.dtype), basis)}
        return state.replace(extra=state.extra | {"notes": notes})

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        return Outcome(self.head(state), 0.0, state.extra, {"h": state.extra["h"]})

    def summarize(self, state: State, batch: Batch) -> tuple[moments.Sums, Array]:
        """Returns the sums for the test, and each domain's totals of (inputs, label, 1)."""
        features, batch = batch_features(self.network, state, batch)
        x, mask = batch["x"].astype(features.dtype), batch["mask"]
        (_, domains, width), (centre, axes) = x.shape, state.extra["notes"]["basis"]
        axes = axes[:, : moments.empty_basis(width, domains).axes.shape[1]]
        axes = jnp.eye(width, dtype=x.dtype) if _takes_one_pass(width, domains) else axes
        label = batch["y"].reshape(*mask.shape, 1).astype(x.dtype)
        if isinstance(self.task, Classification):
            label = jax.nn.one_hot(batch["y"], self.task.num_classes, dtype=x.dtype)
        fold = jax.vmap(moments.assign_folds_by_hash, 1, 1)(x, label, mask)
        rows = jnp.concatenate([x - centre, label, mask[..., None]], axis=-1)
        totals = jnp.where(mask[..., None], rows, 0).sum(0)
        return moments.sum_batch(moments.Basis(centre, axes), x, label, mask, fold), totals

    def refit(self, state: State, total: Any) -> State:
        """Finds the basis for a second pass, or solves for the graph. It cannot be traced."""
        if not _is_unsolved(state):
            return state
        (pooled, by_fold), totals = jax.tree.map(lambda part: np.asarray(part, float), total)
        stored, dtype = state.extra["notes"]["basis"], _solved(state).mask.dtype
        centre, counts, by_domain = np.asarray(stored.centre, float), totals[:, -1], None
        if not all(np.isfinite(part).all() for part in pooled):
            # Training stops at the first batch that holds the value, and says so.
            return _with_graph(state, unsolved(len(centre))._replace(verdict=Verdict.STEADY))

        first = moments.empty_basis(len(centre), len(counts))._replace(centre=centre)
        if stored.axes.any():
            basis = moments.Basis(centre, stored.axes[:, : first.axes.shape[1]])
        else:
            basis = moments.principal_basis(pooled, first)
            if _takes_one_pass(len(centre), len(counts)):
                by_domain, by_fold = by_fold.total(1), projected(by_fold, basis.axes, basis.centre)
            elif basis.axes.any():
                axes = jnp.asarray(stored.axes).at[:, : basis.axes.shape[1]].set(basis.axes)
                notes = {"basis": moments.Basis(jnp.asarray(basis.centre, dtype), axes)}
                return state.replace(extra=state.extra | {"notes": notes})

        thresholds = Thresholds(*(float(state.hyper[name]) for name in Thresholds._fields))
        children = children_from_sums(basis, moments.Sums(pooled, by_fold), thresholds)
        inputs = within_domains(pooled, counts, totals[:, :-1] / np.maximum(counts, 1)[:, None])
        limits = (float(state.hyper[name]) for name in ("least_reliance", "slope_margin"))
        return _with_graph(state, solve_graph(inputs, children, by_domain, *limits))

    def extend(self, algorithm: Algorithm) -> Algorithm:
        refitting = Refitting(summarize=self.summarize, refit=self.refit, is_due=_is_unsolved)
        return dataclasses.replace(algorithm, refitting=refitting)


def idag_inputs(
    backbone: Backbone, *, task: Task, config: InputsConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds a model that solves for a DAG over its inputs, and sees only the label's ancestors.

    It takes tables and vectors, and leaves out the label's children, as `find_children` finds them.
    If the inputs are mixtures of causes and effects, the nodes are directions in place of columns.
    Where it finds no child, it is exactly ERM.

    It needs a pass over the training data before the first step: two, if domains × inputs² is over
    2²¹. `fit` makes them. In a loop of your own, call `idag_jax.refit`.

    Args:
        backbone: A Flax module from [rows, inputs] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: An `InputsConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`. `state.model_state["inputs"]["graph"]` holds the DAG's
        `adjacency` and the `mask` on its nodes, which are `(x − centre) @ basis`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> state = idag_jax.fit(idag_jax.idag_inputs(backbone, task=task), [batch]).state
        >>> idag_jax.dag.is_acyclic(state.model_state["inputs"]["graph"]["adjacency"])
        True
    """
    return _Inputs.build(backbone, task=task, config=config or InputsConfig(), **shared)


def _graph(state: State) -> Any:
    graph = _solved(state)
    return graph.adjacency, graph.mask, int(graph.verdict) != Verdict.BASIS


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _report(state: State, columns: list[str]) -> dict[str, Any]:
    """Names the label's children and ancestors, and says why anything was or was not left out."""
    graph = jax.tree.map(np.asarray, _solved(state))
    verdict, size = Verdict(int(graph.verdict)), len(graph.mask)
    numbered = [f"z{index}" for index in range(size)]
    nodes = np.array(numbered if verdict == Verdict.BASIS else columns or numbered)
    children = nodes[graph.adjacency[:-1, -1] != 0].tolist()
    seen = nodes[graph.mask > 0].tolist()
    order = np.argsort(-graph.varying, kind="stable")
    most = [columns[i] for i in order if columns and graph.varying[i] > graph.varying.max() / 2]
    mostly = f" (mostly of {_listed(most)})" * bool(most)
    varies = f"Slopes vary between the training domains{mostly}"
    plain = "The network sees every input, so this model is ERM's."
    summary = {
        Verdict.UNSOLVED: f"The graph has not been solved. {plain}",
        Verdict.STEADY: f"No input looks like an effect whose strength varies by domain. {plain}",
        Verdict.SLIGHT: f"{varies}, by less than inputs.least_variation. {plain}",
        Verdict.MINOR: f"{varies}. But those directions hold {graph.reliance:.0%} of the signal, "
        f"which is under inputs.least_reliance. {plain}",
        Verdict.NOTHING_ELSE: f"{varies}. But nothing steady predicts the label. {plain}",
        Verdict.COLUMNS: f"{varies}. Left out as effects of the label: {_listed(children)}. The "
        f"network sees the label's ancestors, {len(seen):,} of {size:,} inputs: {_listed(seen)}.",
        Verdict.BASIS: f"{varies}. The inputs mix effects with causes, so the nodes are "
        f"directions: {len(children):,} left out as effects, {len(seen):,} seen by the network.",
    }[verdict]
    return {
        "nodes": "directions" if verdict == Verdict.BASIS else "inputs",
        "children": children,
        "seen": seen,
        "variation": float(graph.variation),
        "reliance": float(graph.reliance),
        "summary": summary,
    }


SPEC = AlgorithmSpec(
    name="idag-inputs",
    factory=idag_inputs,
    config=InputsConfig,
    section="inputs",
    graph=_graph,
    report=_report,
    batchable=True,
)
