"""`learn_dag`: the causal graph of a table's columns."""

import typing
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from idag_jax.dag.discovery.diagnostics import confidence
from idag_jax.dag.discovery.diagnostics.effects import edge_weights, target_effects
from idag_jax.dag.discovery.diagnostics.invariance import check_invariance, private_edges
from idag_jax.dag.discovery.diagnostics.verdict import judge
from idag_jax.dag.discovery.inputs import (
    Experiments,
    Pairs,
    Variable,
    read_arguments,
    variable_names,
)
from idag_jax.dag.discovery.model import scales
from idag_jax.dag.discovery.model.problem import Edges, Score
from idag_jax.dag.discovery.model.table import Kind, Table
from idag_jax.dag.discovery.result import LearnedDag
from idag_jax.dag.discovery.search import linear_graph
from idag_jax.dag.discovery.search.equivalence import representative, settled_edges
from idag_jax.dag.discovery.search.model_choice import (
    Mechanisms,
    Model,
    best_model,
    linear_model,
    prepared,
)

MECHANISMS = typing.get_args(Mechanisms)


def _known_directions(table: Table) -> Edges:
    """Returns the edges that cannot be reversed, or of which an experiment set just one end."""
    intervened = table.intervened
    return ~table.allowed.T | (intervened[:, None] != intervened[:, :, None]).any(0)


def _conventional(model: Model, known: Edges) -> Model:
    """Turns the open edges by convention, unless they clearly fit better as they are."""
    edges, varies = model.edges, model.varies
    sink = model.scaled.table.target if varies.any() else None
    settled = settled_edges(edges, known, varies) & ~model.reversible()
    turned = model.with_edges(representative(edges, settled, sink))
    return turned if turned.cost < model.cost + model.families.per_edge else model


def _counted(graphs: Iterator[Any], progress: Callable[[int], None] | None) -> Iterator[Any]:
    for done, graph in enumerate(graphs, 1):
        yield graph
        if progress:
            progress(done)


def learn_dag(
    X: Any,
    domains: Any = None,
    *,
    target: Variable | None = None,
    names: Sequence[str] | None = None,
    score: Score | None = None,
    forbidden: Pairs = (),
    required: Pairs = (),
    threshold: float = 0.0,
    bootstrap: int = 0,
    search: bool = True,
    sparsity: float = 0.02,
    seed: int = 0,
    progress: Callable[[int], None] | None = None,
    mechanisms: Mechanisms = "auto",
    kinds: Mapping[Variable, Kind] | None = None,
    intervened: Experiments | None = None,
    false_discovery_rate: float | None = None,
) -> LearnedDag:
    """Learns which columns of a table cause which.

    It minimises `score(A) + sparsity · ‖A‖₁` subject to `h(A) = 0`, and then improves the result by
    a search over orderings of the variables, in which each has a likelihood for its kind.

    Args:
        X: [rows, variables]: an array of any numeric type, or a data frame, which may have text
            and categories. It is not changed.
        domains: [rows], each row's domain.
        target: The variable whose mechanism is the same in all domains, by name or by position.
            Its causes' effects are estimated.
        names: By default a data frame's columns, or x0, x1, ….
        score: By default "invariance" given domains and otherwise "likelihood" (Eq. 37), neither of
            which depends on units. "least-squares" (Eq. 30) assumes equal noise variances.
        forbidden: (cause, effect) pairs that must not be edges.
        required: (cause, effect) pairs that must be edges.
        threshold: Other edges whose weight is no larger than this are dropped.
        bootstrap: How many resamples `confidence` is estimated from.
        search: Whether a search over orderings polishes the continuous solver's result.
        sparsity: The weight of the ℓ1 norm in the continuous solver.
        seed: For the search and the bootstrap.
        progress: Called with the number of resamples done.
        mechanisms: "linear" keeps to lines, in the columns' own scales. "curves" adds splines,
            chooses each column's scale and sets outliers aside. "auto" does so too, but allows
            splines only if they help on held-out rows. Least squares and `search=False` are linear.
        kinds: For any variable: "continuous", "binary", "categorical", "ordinal" or "count". By
            default its values tell.
        intervened: For any domain, the variable or variables that an experiment set there.
        false_discovery_rate: Keeps only the edges whose confidence is at least 1 less this rate,
            and none at a variable where the model fails its test. Without a `bootstrap` it draws
            100 resamples.

    Returns:
        A `LearnedDag`.

    Example:
        >>> a, b, noise = np.random.default_rng(0).normal(size=(3, 500))
        >>> X = np.column_stack([a, b, a + b + noise])
        >>> idag_jax.learn_dag(X, names=["a", "b", "total"]).parents("total")
        ('a', 'b')
    """
    if not min(threshold, bootstrap, sparsity) >= 0:
        raise ValueError("threshold, bootstrap and sparsity must not be negative.")
    if mechanisms not in MECHANISMS:
        raise ValueError(f"mechanisms is one of {', '.join(MECHANISMS)}, not {mechanisms!r}.")
    if false_discovery_rate is not None and not 0 < false_discovery_rate < 1:
        raise ValueError("The false discovery rate is a share between 0 and 1, such as 0.1.")
    bootstrap = bootstrap or (100 if false_discovery_rate else 0)
    names = variable_names(X, names)
    table, score = read_arguments(
        X, domains, names, score, target, forbidden, required, kinds or {}, intervened or {}
    )
    typed = search and score != "least-squares"
    if not typed and (mechanisms == "curves" or table.intervened.any()):
        raise ValueError("Curves and interventions need the search, and no least-squares score.")
    rng, known = np.random.default_rng(seed), _known_directions(table)
    restarts = min(200 // len(names), 10)

    with threadpool_limits(1, "blas"):  # The matrices are tiny, and threads only slow them.
        scaled = prepared(table, mechanisms, rng) if typed else scales.as_given(table)
        problem = linear_graph.linear_problem(scaled.table, score)
        edges, solution = linear_graph.solved(problem, sparsity, roughly=search)
        edges = linear_graph.searched(problem, edges, restarts, rng) if search else edges
        if typed:
            found = _conventional(best_model(scaled, edges, mechanisms, rng), known)
            graphs = confidence.resampled_graphs(found, bootstrap, rng)
        else:
            found = linear_model(scaled, edges)
            drawn = linear_graph.resampled(
                problem, edges if search else None, sparsity, bootstrap, rng
            )
            graphs = ((each, found.varies) for each in drawn)
        verdict = judge(found, known, may_drop=typed and mechanisms != "linear")
        model, settled = verdict.model, verdict.settled
        given, edges, varies = model.scaled.given, model.edges, model.varies
        private = private_edges(model) if table.may_vary else np.zeros_like(edges)
        weights = edge_weights(given, edges, varies)
        kept = verdict.kept & ~private & ((np.abs(weights) > threshold) | table.required)
        sureness = None
        if bootstrap:
            sureness, settled = confidence.tally(_counted(graphs, progress), edges, settled, known)
            sureness = np.minimum(sureness, verdict.ceilings)
        if sureness is not None and false_discovery_rate:
            kept = confidence.within_rate(sureness, kept, false_discovery_rate, verdict.doubted)
            kept |= table.required
            if doubted := np.array(names)[verdict.doubted].tolist():
                warnings.warn(
                    f"The model fails its own test at {', '.join(doubted)}. No false discovery "
                    "rate can be promised for the edges there, so they are left out.",
                    stacklevel=2,
                )
        testable = table.target is not None and table.domain.any()
        columns = zip(given.columns, model.scaled.scales, strict=True)
        return LearnedDag(
            names,
            score,
            np.where(kept, weights, 0),
            settled & kept,
            sureness,
            private,
            check_invariance(model, kept) if testable else None,
            *solution[1:],
            mechanisms="curves" if model.is_curved else "linear",
            kinds={column.name: column.kind for column in given.columns},
            levels={column.name: column.levels for column in given.columns if column.levels},
            scales={column.name: scale for column, scale in columns if column.kind == "continuous"},
            rows_used=len(given.domain),
            test=verdict.test,
            effects=target_effects(given, kept, varies),
        )
