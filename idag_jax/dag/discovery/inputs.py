"""Checks `learn_dag`'s arguments, and states them as a `Problem`."""

import difflib
import typing
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from idag_jax.dag.discovery.problem import Edges, Floats, Problem, Score
from idag_jax.dag.graph import is_acyclic

MAX_VARIABLES = 500
SCORES = typing.get_args(Score)

Variable = str | int
Pairs = Iterable[Sequence[Variable]]


def variable_names(X: Any, names: Sequence[str] | None) -> tuple[str, ...]:
    if np.ndim(X) != 2 or np.shape(X)[0] < 3 or not np.shape(X)[1]:
        raise ValueError(f"X must be [rows, variables] with at least 3 rows, not {np.shape(X)}.")
    count = np.shape(X)[1]
    if count > MAX_VARIABLES:
        raise ValueError(f"There are {count:,} variables, and the limit is {MAX_VARIABLES}.")
    given = getattr(X, "columns", [f"x{i}" for i in range(count)]) if names is None else names
    found = tuple(map(str, given))
    if len(set(found)) != len(found) or len(found) != count:
        raise ValueError(f"The {count} variables need {count} different names.")
    return found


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


def _domain_numbers(domains: Any, rows: int) -> np.ndarray:
    if domains is None:
        return np.zeros(rows, int)
    if np.shape(domains) != (rows,):
        raise ValueError(f"domains must have one entry for each of the {rows:,} rows.")
    labels = np.asarray(domains)
    found, numbers, counts = np.unique(
        labels.astype(str) if labels.dtype == object else labels,
        return_inverse=True,
        return_counts=True,
    )
    if counts.min() < 3:
        raise ValueError(f"Domain {found[counts.argmin()]} has fewer than 3 rows.")
    return numbers


def state_problem(
    X: Any,
    domains: Any,
    names: Sequence[str],
    score: Score | None,
    target: Variable | None,
    forbidden: Pairs,
    required: Pairs,
) -> tuple[Problem, Floats]:
    """Checks `learn_dag`'s arguments. Returns the problem and each column's divisor."""
    values = np.array(X, np.float64)
    if (broken := ~np.isfinite(values).all(axis=0)).any():
        raise ValueError(f"Variable {names[int(broken.argmax())]} has missing or infinite values.")
    domain = _domain_numbers(domains, len(values))
    score = score or ("invariance" if domain.any() else "likelihood")
    if score not in SCORES:
        raise ValueError(f"score is one of {', '.join(SCORES)}, not {score!r}.")
    if score == "invariance" and not domain.any():
        raise ValueError("The invariance score needs at least two domains.")

    whole = ~(values % 1).any(0)  # Other columns may differ by rounding alone, in the 15th digit.
    varies = np.ptp(values, axis=0) > np.where(whole, 0, 1e-13 * np.abs(values).max(0))
    must = _edges(required, names)
    allowed = ~_edges(forbidden, names) & ~np.eye(len(names), dtype=bool) & np.outer(varies, varies)
    if (must & ~allowed).any() or not is_acyclic(must):
        raise ValueError("Required edges must not be forbidden, touch a constant or form a cycle.")
    if not varies.all():
        constant = ", ".join(np.array(names)[~varies])
        warnings.warn(f"Constant variables get no edges: {constant}.", stacklevel=3)
    if len(names) >= len(values):
        warnings.warn(
            f"There are more variables ({len(names)}) than rows ({len(values)}) can determine: "
            "only the strongest edges can be found, and some may be chance.",
            stacklevel=3,
        )
    values -= values.mean(0)
    spreads = np.where(varies, values.std(0), 1)
    # Least squares compares the columns' variances, so it may only rescale all alike.
    scales = np.full_like(spreads, min(spreads[varies], default=1))
    scales = scales if score == "least-squares" else spreads
    index = None if target is None else _index(target, names)
    return Problem(values / scales, domain, score, index, allowed & ~must.T, must), scales
