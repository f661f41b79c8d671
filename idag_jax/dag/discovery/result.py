"""What `learn_dag` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from idag_jax.dag.discovery.diagnostics.diagnosis import GraphTest
from idag_jax.dag.discovery.diagnostics.effects import Effect
from idag_jax.dag.discovery.diagnostics.invariance import InvarianceTest
from idag_jax.dag.discovery.inputs import Variable
from idag_jax.dag.discovery.model.problem import Edges, Floats, Score
from idag_jax.dag.discovery.model.table import Kind, Scale

if TYPE_CHECKING:
    import networkx


@dataclass(frozen=True)
class LearnedDag:
    """The graph that `learn_dag` found, and how far to trust it.

    Every matrix is [variables, variables], and its entry [i, j] is about the edge from j to i.

    Attributes:
        names: The variables' names, in the order of the matrices.
        score: The score that was minimised.
        adjacency: Regression weights in the columns' own units; to or from categories, the
            largest of their weights. It is always acyclic.
        settled: True for an edge whose direction the data determine.
        confidence: The share of bootstrap resamples that have the edge, in either direction if it
            is unsettled, and less for an edge that fails other tests. None without a bootstrap.
        private: True for an edge that was dropped because some domain lacks it.
        invariance: The test of whether the target's mechanism is the same in all domains. None
            without a target and domains.
        converged: Whether the continuous solver brought h to 1e-8, or to the 0.01 that the search
            needs.
        history: The solver's `score`, `h`, `multiplier`, `penalty` and `iterations` at each outer
            update.
        mechanisms: "curves" if some edge is a spline, and otherwise "linear".
        kinds: Each variable's kind: "continuous", "binary", "categorical", "ordinal" or "count".
        levels: The values of each text variable, with the reference first.
        scales: Each continuous variable's scale: "as given", "logarithm", "exponential" or "ranks".
        rows_used: The number of rows that the graph was fitted on, without outliers.
        test: The test of the independences that the graph implies: its `p_value`, the number of
            `tests` and the pairs among the `failures`. It also has the pairs with `hidden_causes`,
            the variables that are `not_additive`, and the edges `explained_away` at those.
        effects: For each ancestor of the target, the `cause`, the `term`, and the `direct` and
            `total` effects. Each has a `value`, and a 95% interval from `low` to `high`.

    Example:
        >>> graph = idag_jax.learn_dag(patients[["age", "dose"]], required=[("age", "dose")])
        >>> graph.names, graph.parents("dose")
        (('age', 'dose'), ('age',))
    """

    names: tuple[str, ...]
    score: Score
    adjacency: Floats
    settled: Edges
    confidence: Floats | None
    private: Edges
    invariance: InvarianceTest | None
    converged: bool
    history: list[dict[str, float]]
    mechanisms: Literal["linear", "curves"] = "linear"
    kinds: dict[str, Kind] = field(default_factory=dict)
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    scales: dict[str, Scale] = field(default_factory=dict)
    rows_used: int = 0
    test: GraphTest | None = None
    effects: tuple[Effect, ...] = ()

    def parents(self, variable: Variable) -> tuple[str, ...]:
        """Returns the names of the direct causes of a variable, given by name or position."""
        row = self.names.index(variable) if isinstance(variable, str) else variable
        return tuple(self.names[cause] for cause in np.flatnonzero(self.adjacency[row]))

    def to_networkx(self) -> "networkx.DiGraph":
        """Returns the graph with an arrow from each cause to its effect.

        A node has its `kind`, and an edge its `weight`, `settled` and any `confidence`.
        """
        import networkx

        graph = networkx.DiGraph()
        graph.add_nodes_from(self.names)
        networkx.set_node_attributes(graph, self.kinds, "kind")
        for cause, effect in np.argwhere(self.adjacency.T):
            at = effect, cause
            values = {"weight": float(self.adjacency[at]), "settled": bool(self.settled[at])}
            if self.confidence is not None:
                values["confidence"] = float(self.confidence[at])
            graph.add_edge(self.names[cause], self.names[effect], **values)
        return graph
