"""`learn_dag`: the causal graph of a table's columns."""

import itertools
import typing
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from idag_jax.dag.constraints import Constraint, constraint_function
from idag_jax.dag.discovery import inputs
from idag_jax.dag.discovery.diagnostics import confidence, effects, invariance
from idag_jax.dag.discovery.diagnostics.diagnosis import diagnose
from idag_jax.dag.discovery.inputs import Experiments, Pairs, Variable
from idag_jax.dag.discovery.model.problem import Score
from idag_jax.dag.discovery.model.table import Kind
from idag_jax.dag.discovery.result import LearnedDag
from idag_jax.dag.discovery.search import linear_dag, model_selection
from idag_jax.dag.discovery.search.model_selection import Mechanisms

MECHANISMS = typing.get_args(Mechanisms)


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
    constraint: Constraint = "exponential",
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
        bootstrap: How many bootstrap resamples `confidence` is estimated from.
        search: Whether a search over orderings improves the continuous solver's result.
        sparsity: The weight of the ℓ1 norm in the continuous solver.
        seed: Seeds the search and the bootstrap.
        progress: Called with the number of resamples done.
        mechanisms: "linear" fits lines, on the columns' own scales. "curves" adds splines,
            chooses each column's scale and drops outliers. "auto" does so too, but allows
            splines only if they help on held-out rows. Least squares and `search=False` are linear.
        kinds: For any variable: "continuous", "binary", "categorical", "ordinal" or "count". By
            default it is inferred from the values.
        intervened: For any domain, the variable or variables that an experiment set there.
        false_discovery_rate: Keeps only the edges whose confidence is at least 1 less this rate,
            and none at a variable where the model fails its test. Without a `bootstrap` it draws
            100 resamples.
        constraint: The continuous solver's h: "exponential", "log_det", "polynomial", "spectral",
            or your own function of A.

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
    constraint_function(constraint)  # An unknown name is refused before any work.
    bootstrap = bootstrap or (100 if false_discovery_rate else 0)
    table, score = inputs.read_arguments(
        X, domains, names, score, target, forbidden, required, kinds or {}, intervened or {}
    )
    typed = search and score != "least-squares"  # Whether each kind gets its own likelihood.
    if not typed and (mechanisms == "curves" or table.intervened.any()):
        raise ValueError("Curves and interventions need the search, and no least-squares score.")
    names, rng = tuple(column.name for column in table.columns), np.random.default_rng(seed)
    # A direction is known if the reverse is forbidden, or an experiment set just one end.
    known = ~table.allowed.T | (table.intervened[:, None] != table.intervened[:, :, None]).any(0)

    with threadpool_limits(1, "blas"):  # The matrices are tiny, and threads only slow them.
        table = model_selection.preprocess(table, mechanisms, rng) if typed else table
        problem = linear_dag.linear_problem(table, score)
        edges, solution = linear_dag.solve_continuous(problem, sparsity, constraint, roughly=search)
        if search:
            edges = linear_dag.search_from(problem, edges, min(200 // len(names), 10), rng)
        if typed:
            model = model_selection.best_model(table, edges, mechanisms, rng).canonical(known)
            resamples = confidence.bootstrap_graphs(model, bootstrap, rng)
        else:
            model, start = model_selection.fit_linear(table, edges), edges if search else None
            graphs = linear_dag.bootstrap_graphs(
                problem, start, sparsity, constraint, bootstrap, rng
            )
            resamples = zip(graphs, itertools.repeat(model.varies))
        diagnosis = diagnose(model, known, may_drop=typed and mechanisms != "linear")
        model, kept, settled, max_confidence, test, misspecified = diagnosis
        table, private, frequency = model.table, invariance.private_edges(model), None
        weights = effects.edge_weights(table.unscaled, model.edges, model.varies)
        kept &= ~private & ((np.abs(weights) > threshold) | table.required)
        if bootstrap:
            frequency, settled = confidence.edge_frequencies(
                resamples, model.edges, settled, known, progress
            )
            frequency = np.minimum(frequency, max_confidence)
        if frequency is not None and false_discovery_rate:
            kept = confidence.within_rate(frequency, kept, false_discovery_rate, misspecified)
            kept |= table.required
            if failing := ", ".join(np.array(names)[misspecified]):
                warnings.warn(
                    f"The model fails its own test at {failing}. The false discovery rate cannot "
                    "be controlled for the edges there, so they are left out.",
                    stacklevel=2,
                )
        return LearnedDag(
            names,
            score,
            np.where(kept, weights, 0),
            settled & kept,
            frequency,
            private,
            invariance.check_invariance(model, kept),
            solution.converged,
            solution.history,
            mechanisms="curves" if any(map(model.terms.has_spline, model.chosen)) else "linear",
            kinds={c.name: c.kind for c in table.columns},
            levels={c.name: c.levels for c in table.columns if c.levels},
            scales={c.name: c.scale for c in table.columns if c.kind == "continuous"},
            rows_used=len(table.domain),
            test=test,
            effects=effects.target_effects(table.unscaled, kept, model.varies),
        )
