"""The picture of `idag bench dag --plot`: time against nodes, and error against the true h."""

from collections import defaultdict
from typing import Any

from idag_bench.output.figures import new_figure
from idag_bench.speed.dag_cases import LARGE_CONSTRAINTS, NEAR_DAG, OURS
from idag_bench.speed.timing import Row

_TIMED_GRAPH = "mid-training"
_LEAST_ERROR = 1e-9  # An exact result is drawn here.


def _draw(axes: Any, rows: list[Row], x: str, y: str, colours: dict[str, str]) -> None:
    by_method = defaultdict(list)
    for row in rows:
        by_method[row["method"]].append(row)
    for method, points in by_method.items():
        xs, ys = [row[x] for row in points], [max(row[y], _LEAST_ERROR) for row in points]
        style = "o-" if method.startswith(OURS) else "x--"
        axes.loglog(xs, ys, style, color=colours[method], label=method, markersize=4)
        if y == "median_ms":
            quartiles = zip(*(row["quartiles_ms"] for row in points), strict=True)
            axes.fill_between(xs, *quartiles, color=colours[method], alpha=0.2, linewidth=0)
    axes.grid(alpha=0.3)


def figure_of(rows: list[Row]) -> Any:
    """Draws a column for each constraint on dense graphs, with times above and errors below."""
    names = [row["constraint"] for row in rows if row["constraint"] not in LARGE_CONSTRAINTS]
    constraints = list(dict.fromkeys(names))
    figure = new_figure(3.4 * len(constraints) + 0.6, 6.4)
    grid = figure.subplots(2, len(constraints), sharey="row", squeeze=False)
    for (times, errors), constraint in zip(grid.T, constraints, strict=True):
        shown = [row for row in rows if row["constraint"] == constraint]
        methods = dict.fromkeys(row["method"] for row in shown)
        colours = {method: f"C{index}" for index, method in enumerate(methods)}
        timed = [row for row in shown if row["matrix"] == _TIMED_GRAPH]
        near = [row for row in shown if row["matrix"].startswith(NEAR_DAG)]
        _draw(times, sorted(timed, key=lambda row: row["nodes"]), "nodes", "median_ms", colours)
        _draw(errors, near, "true_h", "h_error", colours)
        times.set_title(constraint, parse_math=False)
        times.set_xlabel("nodes")
        times.legend(fontsize=7)
        errors.set_xlabel(f"true h, at {near[0]['nodes']} nodes")
    grid[0, 0].set_ylabel("ms for h and its gradient")
    grid[1, 0].set_ylabel("relative error of h")
    return figure
