"""The two updates that iDAG adds to an optimiser's, as Optax transformations."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Scalar

from idag_jax.dag.adjacency import Adjacency
from idag_jax.dag.lagrangian import Lagrangian, Schedule, init_lagrangian, update_lagrangian

__all__ = ["augmented_lagrangian", "project_graph"]


def _is_graph(node: Any) -> bool:
    """Tests for an `Adjacency`, or for its two parts by name, as an NNX state holds them."""
    if isinstance(node, Mapping) and set(node) == set(Adjacency._fields):
        return all(part.shape == part.shape[:1] * 2 for part in jax.tree.leaves(node))
    return isinstance(node, Adjacency)


def project_graph() -> optax.GradientTransformation:
    """Keeps a graph's two parts non-negative and free of self-loops. Chain it last.

    It shortens the update of every `dag.Adjacency` among the parameters, such as a `DagLayer`'s, so
    that the step lands on `dag.project` of where it would have landed (iDAG appendix E.5). Other
    parameters' updates pass through.

    Returns:
        A transformation with no state. Its `update` needs the parameters.

    Example:
        >>> params = {"graph": idag_jax.dag.init_adjacency(2)}
        >>> optimizer = optax.chain(optax.sgd(5.0), idag_jax.optim.project_graph())
        >>> gradients = jax.grad(lambda params: params["graph"].l1_norm)(params)
        >>> updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        >>> float(optax.apply_updates(params, updates)["graph"].positive.min())
        0.0
    """

    def shortened(update: Array, part: Array) -> Array:
        return jnp.where(jnp.eye(len(part), dtype=bool), -part, jnp.maximum(update, -part))

    def of_node(node: Any, update: Any) -> Any:
        return jax.tree.map(shortened, update, node) if _is_graph(node) else update

    def project(updates: Any, params: Any) -> Any:
        if not any(map(_is_graph, jax.tree.leaves(params, is_leaf=_is_graph))):
            raise ValueError(
                "project_graph found no dag.Adjacency among the parameters. Pass them to `update`."
            )
        return jax.tree.map(of_node, params, updates, is_leaf=_is_graph)

    return optax.stateless(project)


def augmented_lagrangian(
    growth: Scalar | float = 10.0,
    required_progress: Scalar | float = 0.25,
    max_penalty: Scalar | float = 1e6,
    penalty: float = 1.0,
) -> optax.GradientTransformation:
    """Builds the outer update, which raises the price of cycles until none is left (lines 22-27).

    It is the multiplier's optimiser, and runs apart from the network's: every 100 steps or so, call
    `update(h, state)`. The state is a `dag.Lagrangian`, so add `dag.constraint_loss(state, h)` to
    each step's loss. An update sets `λ ← λ + c·h` and, if `h > α · last h`, `c ← η·c`.

    Args:
        growth: η, which multiplies the penalty c when h has not fallen enough.
        required_progress: α, the share of its last value to which h must fall.
        max_penalty: The ceiling of c.
        penalty: The first value of c.

    Returns:
        A transformation. `init(params)` gives the first state. `update(h, state)` takes h, which is
        the loss's gradient by λ, and gives the step that λ took and the next state.

    Example:
        >>> outer = idag_jax.optim.augmented_lagrangian()
        >>> lagrangian = outer.init({"graph": idag_jax.dag.init_adjacency(2)})
        >>> for h in (2.0, 1.0):
        ...     _, lagrangian = outer.update(h, lagrangian)
        >>> float(idag_jax.dag.constraint_loss(lagrangian, 1.0))  # λ = 3 and c = 10.
        8.0
    """
    schedule = Schedule(growth, required_progress, max_penalty)

    def init(params: Any) -> Lagrangian:
        return init_lagrangian(penalty, jnp.result_type(jnp.float32, *jax.tree.leaves(params)))

    def update(h: Any, state: Any, params: Any = None) -> tuple[Scalar, Lagrangian]:
        if not jax.tree_util.all_leaves([h]) or jnp.ndim(h):
            raise ValueError(
                "augmented_lagrangian takes the scalar h. Call it on its own, and do not chain it "
                "with the network's optimiser."
            )
        return state.penalty * h, update_lagrangian(state, h, schedule)

    return optax.GradientTransformation(init, update)
