"""`idag-inputs`: a DAG over the inputs is solved first; the network sees the label's ancestors."""

from dataclasses import dataclass
from typing import Any, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from idag_jax import dag
from idag_jax.algorithms.idag.input_graph import InputGraph, Limits, Verdict, solve_graph, unsolved
from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import MAX_FEATURES, Backbone, Featurizer
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared, features_in_use
from idag_jax.core.tasks import Classification, Task

_MOST_MOMENTS = 2**26
_MOST_NAMED = 10
_NEVER_AGAIN = 2**30


@dataclass(frozen=True, kw_only=True)
class InputsConfig(ErmConfig):
    """Holds the settings of `idag_inputs`. It also has the fields of `ErmConfig`.

    Inputs are left out only if their slopes' variation passes the first three.

    Attributes:
        noise_margin: How many standard deviations beyond sampling noise slopes must vary.
        least_variation: The share of the label's unexplained variance that their variation between
            domains must account for.
        least_reliance: The share of the signal that the varying directions must hold.
        slope_margin: How many standard errors from zero a parent's slope must be. With 0, every
            node that is not a child of the label is a parent.

    Example:
        >>> idag_jax.InputsConfig(least_reliance=0.2).least_reliance
        0.2
    """

    noise_margin: float = 2.0
    least_variation: float = 0.04
    least_reliance: float = 0.5
    slope_margin: float = 3.0


def _as_arrays(graph: InputGraph, dtype: Any) -> dict[str, Array]:
    arrays = {name: jnp.asarray(value, dtype) for name, value in graph._asdict().items()}
    return arrays | {"verdict": jnp.asarray(int(graph.verdict), jnp.int32)}


def _solved(state: State) -> InputGraph:
    return InputGraph(**state.model_state["inputs"]["graph"])


class _Network(Featurizer):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        if x.ndim != 2:
            raise ValueError(
                f"idag-inputs takes tables and vectors, not examples of shape {x.shape[1:]}. "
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

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        return Outcome(self.head(state), 0.0, state.extra, {"h": state.extra["h"]})

    def summarize(self, state: State, batch: Batch) -> Array:
        """Sums each domain's products of (inputs, label, 1)."""
        features, batch = features_in_use(self.network, state, batch)
        x, mask = batch["x"].astype(features.dtype), batch["mask"][..., None]
        if x.shape[1] * x.shape[2] ** 2 > _MOST_MOMENTS:
            raise ValueError(
                f"idag-inputs needs domains × inputs² to be at most {_MOST_MOMENTS:,}, and there "
                f"are {x.shape[1]:,} domains and {x.shape[2]:,} inputs."
            )
        label = batch["y"].reshape(mask.shape)
        if isinstance(self.task, Classification):
            label = jax.nn.one_hot(batch["y"], self.task.num_classes, dtype=x.dtype)
        rows = jnp.concatenate([x, label, mask], axis=-1) * mask
        return jnp.einsum("bdf,bdg->dfg", rows, rows, precision="highest")

    def refit(self, state: State, sums: Any) -> State:
        """Solves for the graph, unless it has been. It uses SciPy and cannot be traced."""
        old = _solved(state)
        if int(old.verdict) != Verdict.UNSOLVED:
            return state
        limits = Limits(*(float(state.hyper[name]) for name in Limits._fields))
        graph = solve_graph(np.asarray(sums, np.float64), len(old.mask), limits)
        arrays = _as_arrays(graph, old.mask.dtype)
        return state.replace(
            model_state=state.model_state | {"inputs": {"graph": arrays}},
            extra={"h": dag.acyclicity(arrays["adjacency"]).astype(state.extra["h"].dtype)},
        )

    def algorithm_fields(self) -> dict[str, Any]:
        return {"summarize": self.summarize, "refit": self.refit, "refit_every": _NEVER_AGAIN}


def idag_inputs(
    backbone: Backbone, *, task: Task, config: InputsConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds a model that solves for a DAG over its inputs, and sees only the label's ancestors.

    It takes tables and vectors. An input whose slope varies between domains is an effect of the
    label. If the inputs are mixtures of causes and effects, the nodes are directions in place of
    columns. Where it finds no effect, it is exactly ERM.

    It needs `summarize` and `refit` before the first step. `fit` calls them.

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
    varies = (
        f"Slopes vary between the training domains{f' (mostly of {_listed(most)})' * bool(most)}, "
        f"by {graph.variation:.1%} of the label's unexplained variance"
    )
    plain = "The network sees every input, so this model is ERM's."
    summary = {
        Verdict.UNSOLVED: f"The graph has not been solved. {plain}",
        Verdict.STEADY: f"No slope varies between training domains beyond sampling noise. {plain}",
        Verdict.SLIGHT: f"{varies}, which is under inputs.least_variation. {plain}",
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
