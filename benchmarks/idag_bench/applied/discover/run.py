"""`idag discover`: learns a table's causal graph, writes its files and prints a summary."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from idag_bench.applied.discover import graph_files, knowledge, target
from idag_bench.output.console import say, show_table
from idag_bench.output.destinations import DISCOVERY, check_file, check_folder, starts_with
from idag_bench.output.files import write_csv, write_figure, write_json
from idag_bench.output.progress import progress_bar
from idag_data import InputError
from idag_data.errors import listed
from idag_data.tables.variables import Variables
from idag_jax import dag
from idag_jax.dag.discovery.diagnostics.diagnosis import GraphTest
from idag_jax.dag.discovery.diagnostics.effects import Effect
from idag_jax.dag.discovery.diagnostics.independence import LEVEL
from idag_jax.training.signals import deferred_signals

FORMAT_VERSION = 2
_MAX_EDGES_PRINTED = 40
_FILE_STARTS = {
    "discovery.json": b"{",
    "edges.csv": b"cause,effect,weight,confidence",
    "graph.png": b"\x89PNG",
    "graph.gml": b"graph [",
    "graph.dot": b"digraph {",
}
"""The files that the command writes, and the first bytes by which it recognises each."""


def _edge_rows(graph: dag.LearnedDag) -> list[list[str]]:
    return [
        [
            graph.names[cause],
            graph.names[effect],
            f"{graph.adjacency[effect, cause]:.6g}",
            "" if graph.confidence is None else f"{graph.confidence[effect, cause]:.2f}",
            str(graph.settled[effect, cause]).lower(),
        ]
        for cause, effect in np.argwhere(graph.adjacency.T)
    ]


def _grouped_by_value(choices: Mapping[str, str], default: str) -> str:
    """Lists the variables that have each value but the default, as "Binary: a, b. Count: c."."""
    values = dict.fromkeys(value for value in choices.values() if value != default)
    named = {value: listed(name for name in choices if choices[name] == value) for value in values}
    return " ".join(f"{value.capitalize()}: {names}." for value, names in named.items())


def _show_choices(graph: dag.LearnedDag, rows: int, requested: str) -> None:
    if kinds := _grouped_by_value(graph.kinds, "continuous"):
        print(f"Inferred kinds (override with --kind). {kinds}")
    if scales := _grouped_by_value(graph.scales, "as given"):
        print(f"Scales. {scales}")
    if graph.rows_used < rows:
        print(f"The graph was fitted on {graph.rows_used:,} of the {rows:,} rows.")
    if graph.mechanisms == "curves":
        print(f"Mechanisms: curves{', which beat lines on held-out rows' * (requested == 'auto')}.")
    else:
        print("Mechanisms: linear.")


def _listed_pairs(pairs: Iterable[tuple[str, str]]) -> str:
    return listed(" – ".join(pair) for pair in pairs)


def _show_test(test: GraphTest) -> None:
    if test.p_value < LEVEL:
        print(
            f"The graph fails its test (p = {test.p_value:.2g}): it implies that these pairs are "
            f"independent, and they are not: {_listed_pairs(test.failures)}. A hidden common "
            "cause or a wrong mechanism can cause that."
        )
    elif test.tests:
        print(f"The {test.tests:,} independences that it implies hold (p = {test.p_value:.2g}).")
    if test.hidden_causes:
        print(f"A hidden common cause explains these better: {_listed_pairs(test.hidden_causes)}.")
    if test.not_additive:
        print(
            f"These are not sums of their parents' effects: {listed(test.not_additive)}. Causes "
            "may interact, or the rows may mix groups: give any column for those as --domain."
        )
    if test.explained_away:
        print(f"Dropped, as that misfit could explain them: {_listed_pairs(test.explained_away)}.")


def _effect_record(effect: Effect) -> dict[str, Any]:
    direct = effect.direct and effect.direct._asdict()
    return effect._asdict() | {"direct": direct, "total": effect.total._asdict()}


def _learn(table: Variables, bootstrap: int, options: dict[str, Any]) -> dag.LearnedDag:
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            progress_bar("resample", bootstrap) as advance,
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


def check_destination(out: Path, inputs: Iterable[Path]) -> None:
    """Refuses a folder in which the result would replace an input, or a file of the user's."""
    for path in inputs:
        if path.resolve() in [(out / name).resolve() for name in _FILE_STARTS]:
            raise InputError(f"The result would overwrite {path}. Choose another --out.")
    check_folder(out, "discover", DISCOVERY, _FILE_STARTS)
    for name, start in _FILE_STARTS.items():
        check_file(out / name, "discover", functools.partial(starts_with, opening=start))


def discover(
    table: Variables, out: Path, bootstrap: int | None, truth: Path | None, **options: Any
) -> None:
    """Learns a table's graph and writes it to `out`. `options` go to `learn_dag`."""
    check_destination(out, [truth] if truth else [])
    true_graph = knowledge.read_graph(truth, table) if truth else None
    for notice in table.notices:
        say(f"Warning: {notice}")
    rows, size = table.values.shape
    say(f"Learning a graph of {size} variables from {rows:,} rows")
    graph = _learn(table, (100 if size <= 30 else 20) if bootstrap is None else bootstrap, options)

    header, edges = ["cause", "effect", "weight", "confidence", "settled"], _edge_rows(graph)
    predictor = target.fit_predictor(graph, table)
    comparison = None if true_graph is None else dag.compare(graph.adjacency != 0, true_graph)
    private = [[graph.names[j], graph.names[i]] for i, j in np.argwhere(graph.private)]

    figure = graph_files.draw(graph, table.target)
    result = {
        "format_version": FORMAT_VERSION,
        "score": graph.score,
        "variables": graph.names,
        "rows": rows,
        "rows_used": graph.rows_used,
        "mechanisms": graph.mechanisms,
        "kinds": graph.kinds,
        "levels": graph.levels,
        "scales": graph.scales,
        "intervened": options["intervened"],
        "false_discovery_rate": options["false_discovery_rate"],
        "test": graph.test and dataclasses.asdict(graph.test),
        "notices": table.notices,
        "target": table.target,
        "parents": graph.parents(table.target) if table.target else None,
        "invariance": graph.invariance and dataclasses.asdict(graph.invariance),
        "effects": [_effect_record(effect) for effect in graph.effects],
        "predictor": predictor,
        "private_edges": private,
        "comparison": comparison and comparison._asdict(),
        "converged": graph.converged,
        "history": graph.history,
    }
    check_destination(out, [])  # The folder may have changed during the search.
    out.mkdir(parents=True, exist_ok=True)
    with deferred_signals(True):  # An interrupt must not leave files of two graphs.
        write_json(out / "discovery.json", result)  # First, as it marks the folder as ours.
        write_csv(out / "edges.csv", header, edges)
        write_figure(out / "graph.png", figure, 110)
        graph_files.write(graph.to_networkx(), out)

    _show_choices(graph, rows, options["mechanisms"])
    print(f"\n{len(edges)} edges by the {graph.score} score, in {out / 'edges.csv'}")
    if 0 < len(edges) <= _MAX_EDGES_PRINTED:
        show_table(header, edges, text_columns=2)
    if unsettled := np.count_nonzero(graph.adjacency[~graph.settled]):
        why = "assumes equal noise" if graph.score == "least-squares" else "is just one that fits"
        print(f"The data cannot settle the direction of {unsettled} of them: the one shown {why}.")
    if private:
        print(f"Dropped, as some domain lacks them: {listed(map(' → '.join, private))}.")
    if graph.test:
        _show_test(graph.test)
    if comparison:
        print("Structural Hamming distance {}, precision {:.2f}, recall {:.2f}".format(*comparison))
    if table.target:
        target.show(graph, table, table.target, predictor)
