"""`idag discover`: the causal graph of a table, with what it rests on."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from idag_bench.discover import drawing
from idag_bench.output.console import say, show_table
from idag_bench.output.files import refuse_url, write_csv, write_json
from idag_bench.output.progress import counting
from idag_bench.output.summaries import show_scores
from idag_data import InputError
from idag_data.errors import choose, listed
from idag_data.scale import digits_needed
from idag_data.tables.cells import Cells
from idag_data.tables.reader import read_table
from idag_data.tables.variables import Variables
from idag_jax import Classification, Regression, dag
from idag_jax.dag.discovery.invariance import LEVEL
from idag_jax.dag.discovery.regression import logistic, with_intercept
from idag_jax.training import scores

FORMAT_VERSION = 1
_MOST_EDGES_PRINTED = 40


def _variables(name: str, table: Variables) -> list[str]:
    """Returns the variable that `name` means, or all the indicators of that column."""
    names = list(table.values.columns)
    found = choose(name, dict.fromkeys([*names, *(table.column_of[n] for n in names)]), "variable")
    return [each for each in names if found in (each, table.column_of[each])]


def read_edges(arguments: Sequence[str], table: Variables) -> list[tuple[str, str]]:
    """Parses edges written as CAUSE->EFFECT or CAUSE,EFFECT, where * stands for any variable."""
    edges = []
    for argument in arguments:
        ends = re.split("->|→" if re.search("->|→", argument) else "[,:]", argument)
        if len(ends) != 2:
            raise InputError(f"An edge is 'CAUSE->EFFECT', in quotes, not {argument!r}.")
        causes, effects = (
            list(table.values.columns) if end.strip() == "*" else _variables(end, table)
            for end in ends
        )
        edges += [(cause, effect) for cause in causes for effect in effects if cause != effect]
    return edges


def read_graph(path: Path, table: Variables) -> np.ndarray:
    """Reads a known graph from a table with the columns cause and effect."""
    cells, names = Cells(read_table(path, ("cause", "effect")), path), list(table.values.columns)
    graph = np.zeros((len(names), len(names)), bool)
    for ends in zip(*(cells.text(cells.find(key)) for key in ("effect", "cause")), strict=True):
        graph[np.ix_(*([names.index(name) for name in _variables(end, table)] for end in ends))] = (
            True
        )
    return graph


def _edge_rows(graph: dag.LearnedDag, shown: np.ndarray) -> list[list[str]]:
    return [
        [
            graph.names[cause],
            graph.names[effect],
            f"{graph.adjacency[effect, cause]:.6g}",
            "" if graph.confidence is None else f"{graph.confidence[effect, cause]:.2f}",
            str(graph.settled[effect, cause]).lower(),
        ]
        for cause, effect in np.argwhere(shown.T)
    ]


def _predictor(table: Variables, parents: Sequence[str]) -> dict[str, Any]:
    """Fits a linear or logistic model of the target in the columns' units, and scores its fit."""
    X, y = table.values[list(parents)].to_numpy(), table.values[table.target].to_numpy()
    standard, binary = (X - X.mean(0)) / X.std(0), len(np.unique(y)) == 2
    positive = float(y.max()) if binary else None
    y = (y == positive).astype(int) if binary else y
    fitted = (
        logistic(standard, y).weights if binary else np.linalg.lstsq(with_intercept(standard), y)[0]
    )
    weights = fitted[:-1] / X.std(0)
    linear = with_intercept(standard) @ fitted
    outputs = np.column_stack([0 * linear, linear]) if binary else linear[:, None]
    task = Classification(2) if binary else Regression()
    domains = np.full(len(y), "all") if table.domains is None else table.domains
    return {
        "model": "logistic" if binary else "linear",
        "positive": positive,
        "intercept": float(fitted[-1] - weights @ X.mean(0)),
        "weights": dict(zip(parents, weights.tolist(), strict=True)),
        "scores": {
            str(name): scores.with_intervals(task, outputs[domains == name], y[domains == name])
            for name in np.unique(domains)
        },
    }


def _verdict(graph: dag.LearnedDag, target: str) -> str:
    if (test := graph.invariance) is None:
        return "Without --domain, nothing tests whether these parents hold at another site."
    if test.p_value >= LEVEL:
        return f"Given them, {target} behaves alike in all domains (p = {test.p_value:.2g})."
    failed = f"They fail the invariance test (p = {test.p_value:.2g})"
    if test.passing is not None:
        return f"{failed}, but this set passes: {listed(test.passing) or 'no parents'}."
    return (
        f"{failed}, and no set of parents passes ({test.sets_tried:,} tried). That points to "
        "hidden causes or a shifted label: do not read these parents as the causes."
    )


def _formula(table: Variables, predictor: dict[str, Any]) -> str:
    """Writes the predictor as a formula, with enough digits that large offsets still cancel."""
    intercept, weights = predictor["intercept"], predictor["weights"]
    sizes = [abs(weight * table.values[name].mean()) for name, weight in weights.items()]
    spread = 1 if predictor["model"] == "logistic" else table.values[table.target].std()
    digits = digits_needed(max([abs(intercept), *sizes]), spread, 4)
    terms = "".join(f" {weight:+.{digits}g}·{name}" for name, weight in weights.items())
    return f"{intercept:.{digits}g}{terms}"


def _show_target(
    graph: dag.LearnedDag, table: Variables, target: str, predictor: dict[str, Any]
) -> None:
    row = graph.names.index(target)
    print(f"\nParents of {target}: {', '.join(graph.parents(target)) or 'none'}")
    open_ = (graph.adjacency != 0) & ~graph.settled
    if either := [graph.names[other] for other in np.flatnonzero(open_[row] | open_[:, row])]:
        print(
            f"The data cannot settle whether these are its causes or its effects: {listed(either)}."
        )
    print(_verdict(graph, target))
    left = f"logit({target})" if predictor["model"] == "logistic" else target
    print(f"\nPredictor, scored on its own rows: {left} = {_formula(table, predictor)}")
    show_scores(predictor["scores"], dict.fromkeys(predictor["scores"], "fitted"))


def _learn(table: Variables, bootstrap: int, options: dict[str, Any]) -> dag.LearnedDag:
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            counting("resample", bootstrap) as advance,
        ):
            warnings.simplefilter("always", UserWarning)
            graph = dag.learn_dag(
                table.values,
                table.domains,
                target=table.target,
                bootstrap=bootstrap,
                progress=lambda done: advance(done, ""),
                **options,
            )
    except ValueError as error:
        raise InputError(str(error)) from error
    for warning in caught:
        say(f"Warning: {warning.message}")
    return graph


def discover(
    table: Variables, out: Path, bootstrap: int | None, truth: Path | None, **options: Any
) -> None:
    """Learns a table's graph and writes it to `out`. `options` go to `learn_dag`."""
    refuse_url(out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    if truth and truth.resolve() == (out / "edges.csv").resolve():
        raise InputError(f"The result would overwrite {truth}. Choose another --out.")
    known = read_graph(truth, table) if truth else None
    for notice in table.notices:
        say(f"Warning: {notice}")
    rows, size = table.values.shape
    say(f"Learning a graph of {size} variables from {rows:,} rows")
    graph = _learn(table, (100 if size <= 30 else 20) if bootstrap is None else bootstrap, options)

    columns = np.array([table.column_of[name] for name in graph.names])
    shown = (graph.adjacency != 0) & (columns[:, None] != columns)  # Not within one column.
    header, edges = ["cause", "effect", "weight", "confidence", "settled"], _edge_rows(graph, shown)
    predictor = _predictor(table, graph.parents(table.target)) if table.target else None
    comparison = None if known is None else dag.compare(shown, known)
    private = [[graph.names[j], graph.names[i]] for i, j in np.argwhere(graph.private)]

    out.mkdir(parents=True, exist_ok=True)
    write_csv(out / "edges.csv", header, edges)
    drawing.draw(graph, shown, table.target).savefig(out / "graph.png", dpi=110)
    result = {
        "format_version": FORMAT_VERSION,
        "score": graph.score,
        "variables": graph.names,
        "rows": rows,
        "notices": table.notices,
        "target": table.target,
        "parents": graph.parents(table.target) if table.target else None,
        "invariance": graph.invariance and dataclasses.asdict(graph.invariance),
        "predictor": predictor,
        "private_edges": private,
        "comparison": comparison and comparison._asdict(),
        "converged": graph.converged,
        "history": graph.history,
    }
    write_json(out / "discovery.json", result)

    print(f"{len(edges)} edges by the {graph.score} score, in {out / 'edges.csv'}")
    if 0 < len(edges) <= _MOST_EDGES_PRINTED:
        show_table(header, edges, text_columns=2)
    if unsettled := np.sum(shown & ~graph.settled):
        basis = "assumes equal noise" if graph.score == "least-squares" else "is only one that fits"
        print(
            f"The data cannot settle the direction of {unsettled} of them: the one shown {basis}."
        )
    if private:
        print(
            f"Dropped, as some domain lacks them: {listed(' → '.join(edge) for edge in private)}."
        )
    if comparison:
        print("Structural Hamming distance {}, precision {:.2f}, recall {:.2f}".format(*comparison))
    if table.target and predictor:
        _show_target(graph, table, table.target, predictor)
