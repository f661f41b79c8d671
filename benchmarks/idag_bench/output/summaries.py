"""Prints summaries of data sets and of results in a terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from idag_bench.output.console import say, show_table
from idag_bench.output.table import SCORES, warning_lines
from idag_data import Dataset, Split, fit_encoding
from idag_data.sources.checks import class_counts, dataset_warnings
from idag_data.tables.formats import TableRows
from idag_data.tables.scale import digits_needed

_MOST_CLASSES_ACROSS = 12
_MOST_DOMAINS, _FIRST_DOMAINS = 200, 20
_BY_DOMAIN = ("scores", "test_scores", "accuracy")


def _truncated(rows: list[list[str]], per_domain: int = 1) -> list[list[str]]:
    """Returns a table's rows, or only the first domains' if there are very many."""
    if (count := len(rows) // per_domain) <= _MOST_DOMAINS:
        return rows
    return [*rows[: per_domain * _FIRST_DOMAINS], [f"and {count - _FIRST_DOMAINS:,} more"]]


def _label_columns(dataset: Dataset) -> tuple[list[str], list[list[str]]]:
    """Returns the header and each domain's cells for the columns that describe the label."""
    if not dataset.classes:
        moments = [(part.y.mean(), part.y.std()) for part in dataset.domains.values()]
        rows = [[f"{mean:.{digits_needed(mean, std, 4)}g}", f"{std:.4g}"] for mean, std in moments]
        return ["label's mean", "spread"], rows
    counts = class_counts(dataset)
    if len(dataset.classes) <= _MOST_CLASSES_ACROSS:
        return list(dataset.classes), [[f"{count:,}" for count in row] for row in counts]
    rows = [[f"{value:,}" for value in ((row > 0).sum(), row.min(), row.max())] for row in counts]
    return ["classes", "smallest", "largest"], rows


def _role(name: str, dataset: Dataset, split: Split) -> str:
    """Returns the part of the split that a domain is in, or counts if the data itself splits it."""
    parts = {"train": split.train, "val": split.validation, "test": split.test}
    sizes = {role: len(part[name]) for role, part in parts.items() if name in part}
    if len(sizes) > 1 and dataset.domains[name].parts is not None:
        return ", ".join(f"{count:,} {role}" for role, count in sizes.items())
    return next(iter(sizes), "unused")


def data_warnings(dataset: Dataset, split: Split) -> list[str]:
    """Returns warnings about what was dropped or looks odd, in the data and in this split."""
    lines = dataset_warnings(dataset)
    if tables := {n: part.x for n, part in split.test.items() if isinstance(part.x, TableRows)}:
        if len(tables) > _MOST_DOMAINS:
            tables = {"the test rows": TableRows(pd.concat(x.frame for x in tables.values()))}
        encoding = fit_encoding(part.x for part in split.train.values())
        lines += [f"In {n}, {notice}" for n, x in tables.items() for notice in encoding.notices(x)]
    if len(split.train) == 1:
        lines.append("Only one domain trains, so nothing shows what changes between domains.")
    return lines


def show_data(dataset: Dataset, split: Split, warnings: Sequence[str]) -> None:
    """Prints the counts by domain and class, and then the warnings, to stderr."""
    header, label_cells = _label_columns(dataset)
    rows = [
        [name, _role(name, dataset, split), f"{len(examples):,}", *cells]
        for (name, examples), cells in zip(dataset.domains.items(), label_cells, strict=True)
    ]
    header = ["domain", "role", "examples", *header]
    show_table(header, _truncated(rows), text_columns=2, stderr=True)
    for line in warning_lines(warnings):
        say(line)


def show_scores(by_domain: Mapping[str, Any], roles: Mapping[str, str]) -> None:
    """Prints each domain's scores, with their 95% intervals on the line below."""
    shown = {key: style for key, style in SCORES.items() if key in next(iter(by_domain.values()))}

    def cell(values: Any, spec: str) -> str:
        return "" if any(map(math.isnan, values)) else "–".join(format(v, spec) for v in values)

    rows = []
    for name, scores in by_domain.items():
        values = [cell([scores[key]], spec) or "undefined" for key, (_, spec) in shown.items()]
        bounds = [cell(scores["intervals"].get(key, ()), spec) for key, (_, spec) in shown.items()]
        rows.append([name, roles[name], f"{scores['examples']:,}", *values])
        rows.append(["", "95% interval", "", *(bound.replace("%–", "–") for bound in bounds)])
    header = ["domain", "role", "examples", *(title for title, _ in shown.values())]
    show_table(header, _truncated(rows, 2), text_columns=2)


def show_worst_group(groups: Sequence[Mapping[str, Any]] | None) -> None:
    """Prints the lowest accuracy of any class in any domain, beside that of all the examples."""
    if groups:
        worst, count = min(groups, key=lambda g: g["accuracy"]), sum(g["examples"] for g in groups)
        overall = sum(group["accuracy"] * group["examples"] for group in groups) / count
        print(
            f"Worst-group accuracy {worst['accuracy']:.1%}: {worst['class']} in {worst['domain']} "
            f"({worst['examples']:,} of {count:,} examples). Over all groups: {overall:.1%}."
        )


def _show_graphs(result: dict[str, Any], models: dict[str, Any]) -> None:
    """Prints the statistics of the learned graph, with a column for each of the `models`."""
    print(f"\nGraph of {result['graph']['nodes']} nodes; peak h {result['peak_h']:.3g}")
    graphs = [model["graph"] for model in models.values()]
    counts = {
        "edges kept": "edges_kept",
        f"pruned as weak (≤ {graphs[0]['threshold']})": "edges_pruned_as_weak",
        "pruned from cycles": "edges_pruned_from_cycles",
        "label's parents": "label_parents",
        "label's children": "label_children",
    }
    rows = [["h before pruning", *(f"{graph['h']:.3g}" for graph in graphs)]]
    rows += [[name, *(f"{graph[key]:,}" for graph in graphs)] for name, key in counts.items()]
    rows += [
        [f"mask {key}", *(f"{graph['mask'][key]:.3g}" for graph in graphs)]
        for key in graphs[0]["mask"]
    ]
    show_table(["", *models], rows)
    parents = (f"{name} ({weight:.2g})" for name, weight in graphs[0]["strongest_parents"].items())
    print(f"The label's strongest parents: {', '.join(parents) or 'none'}")
    print("The run's graph.csv has every feature, and graph.png draws causes, label and effects.")


def describe_selection(result: dict[str, Any]) -> str:
    """Returns a phrase that says which weights a result was scored with."""
    if result["selection"] == "swad":
        return "steps {first_step} to {last_step} (averaged by SWAD)".format(**result["swad"])
    if result["selection"] == "diwa":
        return f"{len(result['diwa']['draws'])} draws (averaged by DiWA)"
    if (mean := result.get("moving_average")) and mean["first_step"]:
        return "steps {first_step} to {last_step} (their moving average)".format(**mean)
    if result.get("solved"):
        return "solved on all the training rows"
    by = f"by validation {result['select_by']}" if result["selection"] == "validation" else "last"
    return f"step {result['step']} (selected: {by})"


def show_result(result: dict[str, Any]) -> None:
    """Prints a run's `result.json`: its scores, its algorithm's reports and its graph."""
    print(f"{result['algorithm']} on {result['data']}, {describe_selection(result)}")
    roles = dict.fromkeys(result["scores"], "validation") | {result["test_domain"]: "unseen"}
    if result["scores"]:
        show_scores(result["scores"], roles)
    if result["test_domain"] is None and (tested := result.get("test_scores")):
        print()
        show_scores(tested, dict.fromkeys(tested, "test"))
    show_worst_group(result.get("test_groups"))
    for key, report in result.items():
        if isinstance(report, dict) and "summary" in report and key not in _BY_DOMAIN:
            print(f"\n{report['summary']}")
    if result["graph"]:
        averaged = result["selection"] == "swad"
        models = {"SWAD's average" if averaged else f"step {result['step']} (selected)": result}
        if averaged or result["last"]["step"] != result["step"]:
            models[f"step {result['last']['step']} (last)"] = result["last"]
        _show_graphs(result, models)
