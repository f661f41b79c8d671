"""Checks `learn_dag`'s arguments, and turns them into a `TypedTable`."""

import difflib
import typing
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from idag_jax.dag.discovery.model.problem import Edges, Score
from idag_jax.dag.discovery.model.table import Kind, TypedTable, possible_edges, read_column
from idag_jax.dag.graph import is_acyclic

MAX_VARIABLES = 500
SCORES = typing.get_args(Score)

Variable = str | int
Pairs = Iterable[Sequence[Variable]]
Experiments = Mapping[Any, Variable | Iterable[Variable]]


def _variable_names(X: Any, names: Sequence[str] | None) -> tuple[str, ...]:
    if np.ndim(X) != 2 or np.shape(X)[0] < 3 or not np.shape(X)[1]:
        raise ValueError(f"X must be [rows, variables] with at least 3 rows, not {np.shape(X)}.")
    count = np.shape(X)[1]
    if count > MAX_VARIABLES:
        raise ValueError(f"There are {count:,} variables, and the limit is {MAX_VARIABLES}.")
    default = getattr(X, "columns", [f"x{i}" for i in range(count)])
    names = tuple(map(str, default if names is None else names))
    if len(set(names)) != len(names) or len(names) != count:
        raise ValueError(f"The {count} variables need {count} different names.")
    return names


def _index(variable: Variable, names: Sequence[str]) -> int:
    if isinstance(variable, int | np.integer) and -len(names) <= variable < len(names):
        return int(variable) % len(names)
    if variable in names:
        return names.index(str(variable))
    close = difflib.get_close_matches(str(variable), names)
    guess = f" Did you mean {' or '.join(close)}?" if close else ""
    raise ValueError(f"Unknown variable {variable!r}.{guess}")


def _edges(pairs: Pairs, names: Sequence[str]) -> Edges:
    edges = np.zeros((len(names), len(names)), bool)
    for pair in pairs:
        if isinstance(pair, str) or np.shape(pair) != (2,):
            raise ValueError(f"Edges are given as a sequence of (cause, effect), not as {pair!r}.")
        edges[_index(pair[1], names), _index(pair[0], names)] = True
    return edges


def _domain_numbers(domains: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct domains, and each row's index among them."""
    if domains is None:
        return np.zeros(1), np.zeros(rows, int)
    if np.shape(domains) != (rows,):
        raise ValueError(f"domains must have one entry for each of the {rows:,} rows.")
    labels = np.asarray(domains)
    labels = labels.astype(str) if labels.dtype == object else labels
    distinct, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if counts.min() < 3:
        raise ValueError(f"Domain {distinct[counts.argmin()]} has under 3 rows. Drop or merge it.")
    return distinct, numbers


def _intervened(experiments: Experiments, domains: np.ndarray, names: Sequence[str]) -> Edges:
    intervened = np.zeros((len(domains), len(names)), bool)
    if experiments and len(domains) < 2:
        raise ValueError("An intervention needs at least two domains: one with it and one without.")
    for domain, variables in experiments.items():
        matches = [label == domain or str(label) == str(domain) for label in domains.tolist()]
        if not any(matches):
            choices = ", ".join(map(str, domains))
            raise ValueError(f"Unknown domain {domain!r}. There are: {choices}.")
        for variable in [variables] if isinstance(variables, str | int | np.integer) else variables:
            intervened[matches, _index(variable, names)] = True
    return intervened


def read_arguments(
    X: Any,
    domains: Any,
    names: Sequence[str] | None,
    score: Score | None,
    target: Variable | None,
    forbidden: Pairs,
    required: Pairs,
    kinds: Mapping[Variable, Kind],
    experiments: Experiments,
) -> tuple[TypedTable, Score]:
    """Returns the table with its background knowledge, and the score after any default."""
    names = _variable_names(X, names)
    kind_of = {_index(variable, names): kind for variable, kind in kinds.items()}
    cells = [X.iloc[:, i] for i in range(len(names))] if hasattr(X, "iloc") else np.asarray(X).T
    columns = tuple(read_column(name, cells[i], kind_of.get(i)) for i, name in enumerate(names))
    known_domains, domain = _domain_numbers(domains, len(cells[0]))
    score = score or ("invariance" if domain.any() else "likelihood")
    if score not in SCORES:
        raise ValueError(f"score is one of {', '.join(SCORES)}, not {score!r}.")
    if score == "invariance" and not domain.any():
        raise ValueError("The invariance score needs at least two domains.")
    intervened = _intervened(experiments, known_domains, names)

    forced, allowed = _edges(required, names), possible_edges(columns) & ~_edges(forbidden, names)
    allowed[intervened.all(0)] = False
    if (forced & ~allowed).any() or not is_acyclic(forced):
        raise ValueError("Required edges must not be forbidden, touch a constant or form a cycle.")
    if constant := ", ".join(column.name for column in columns if column.is_constant):
        warnings.warn(f"Constant variables get no edges: {constant}.", stacklevel=3)
    if len(names) >= len(domain):
        warnings.warn(
            f"There are more variables ({len(names)}) than rows ({len(domain)}) can determine: "
            "only the strongest edges can be found, and some may be chance.",
            stacklevel=3,
        )
    allowed &= ~forced.T
    node = None if target is None else _index(target, names)
    may_vary = score == "invariance"
    return TypedTable(columns, domain, intervened, may_vary, node, allowed, forced), score
