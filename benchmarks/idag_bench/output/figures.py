"""Plots of data, of training and of graphs. Matplotlib is imported when the first is drawn."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from idag_bench.output import diagram
from idag_data import Dataset

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Records = list[dict[str, Any]]

_MOST_NAMED_BARS = 30


def new_figure(width: float, height: float, layout: Any = "constrained") -> Figure:
    """Returns an empty figure of this size, in inches."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout=layout)


def diagram_figure(graph: diagram.Diagram) -> Figure:
    """Draws a diagram on a figure of its own."""
    figure = new_figure(10, 0.7 + 0.38 * graph.num_rows, layout=None)
    diagram.draw(figure.add_axes((0, 0, 1, 1)), graph)
    return figure


def _draw_examples(axes: Axes, dataset: Dataset, columns: int = 20) -> None:
    """Draws two rows for each domain, with the classes in order."""
    rows, classes = [], range(len(dataset.classes))
    for examples in dataset.domains.values():
        count = columns // len(classes)
        for chosen in (slice(count), slice(count, 2 * count)):
            images = [image for c in classes for image in examples.x[examples.y == c][chosen]]
            rows.append(as_rgb(np.hstack(images)))
        rows.append(np.full_like(rows[-1][:3], 255))
    sheet = np.vstack(rows)
    axes.imshow(sheet, interpolation="nearest")
    band = len(sheet) / len(dataset.domains)
    axes.set_yticks(band * (np.arange(len(dataset.domains)) + 0.45), list(dataset.domains))
    axes.set(xticks=[], frame_on=False)


def series(records: Records, key: str) -> tuple[list[int], list[Any]]:
    """Returns the steps at which a metric was recorded, and its values there."""
    recorded = [record for record in records if key in record]
    return [record["step"] for record in recorded], [record[key] for record in recorded]


def learned_graph(
    graph: diagram.Diagram, mask: NDArray[Any], names: list[str], records: Records
) -> Figure:
    """Draws the diagram above the mask and, where they were recorded, h and the penalty."""
    figure = new_figure(12, 8)
    top, bottom = figure.subfigures(2, squeeze=False)[:, 0]
    diagram.draw(top.subplots(), graph)
    curves = [key for key in ("h", "penalty") if any(key in record for record in records)]
    bars, *others = bottom.subplots(1, 1 + len(curves), squeeze=False)[0]
    order = np.argsort(-mask, kind="stable")
    if len(mask) <= _MOST_NAMED_BARS:
        bars.barh(np.arange(len(mask)), mask[order])
        bars.set_yticks(np.arange(len(mask)), [names[i] for i in order], parse_math=False, size=8)
        bars.invert_yaxis()
    else:
        bars.stairs(mask[order], fill=True)
        bars.set_xlabel("features, strongest first")
    bars.set_title("The mask: what reaches the label")
    for key, axes in zip(curves, others, strict=True):
        if key == "h":
            axes.plot(*series(records, key), color="C1")
            axes.set_yscale("symlog", linthresh=1e-6)
            axes.set(title="iDAG's acyclicity h; 0 is a DAG", xlabel="step", ylim=(0, None))
        else:
            axes.semilogy(*series(records, key))
            axes.set(title="The penalty c", xlabel="step")
    return figure


def demo(panels: list[tuple[str, Dataset, dict[str, float]]], graph: diagram.Diagram) -> Figure:
    """Draws each panel, a (title, data, accuracy by method), and below them iDAG's graph."""
    figure = new_figure(12, 10)
    figure.suptitle("idag demo: a small demonstration on 1,797 digits, with one seed")
    *rows, last = figure.subfigures(len(panels) + 1, squeeze=False)[:, 0]
    for row, (title, dataset, accuracies) in zip(rows, panels, strict=True):
        data, scores = row.subplots(1, 2, width_ratios=(2, 1))
        _draw_examples(data, dataset)
        data.set_title(title)
        heights = [100 * accuracy for accuracy in accuracies.values()]
        scores.bar_label(scores.bar(list(accuracies), heights, color=["C7", "C0"]), fmt="%.1f")
        scores.set(title="Accuracy on the unseen domain, %", ylim=(0, 105))
    diagram.draw(last.subplots(), graph)
    return figure


def as_rgb(image: NDArray[Any]) -> NDArray[Any]:
    """Returns an image as RGB: one channel is grey, two are red and green, and extras are cut."""
    return np.dstack([image] * 3 if image.shape[-1] == 1 else [image, 0 * image])[..., :3]


def contact_sheet(rows: list[tuple[str, NDArray[Any]]]) -> Figure:
    """Draws a row of images for each title."""
    figure = new_figure(10, 1.1 * len(rows))
    for axes, (title, images) in zip(figure.subplots(len(rows)), rows, strict=True):
        axes.imshow(as_rgb(np.hstack(list(images))), interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False, anchor="W")
        axes.set_ylabel(title, rotation=0, ha="right", va="center", parse_math=False)
    return figure


def curves(records: Records, result: dict[str, Any]) -> Figure:
    """Draws the training loss and each domain's validation score, and marks the selected step."""
    figure = new_figure(12, 3.6)
    training, validation = figure.subplots(1, 2)
    training.plot(*series(records, "supervised"))
    training.set(title="Supervised training loss", xlabel="step")
    metric = "loss" if result["selection"] == "swad" else result["select_by"]
    steps, scores = series(records, "validation")
    domains = result.get("validation_domains", result["train_domains"])
    names = [name for name in domains if name in result["scores"]]
    values = (np.array([step[name][metric] for step in scores], float) for name in names)
    lines = [validation.plot(steps, curve, ".-")[0] for curve in values]
    if averaged := result.get("swad"):
        validation.axvspan(averaged["first_step"], averaged["last_step"], color="grey", alpha=0.15)
    else:
        validation.axvline(result["step"], color="grey", linestyle=":")
    validation.set(title=f"Validation {metric}; the selection is in grey", xlabel="step")
    for text in validation.legend(lines[:10], names[:10]).get_texts():
        text.set_parse_math(False)
    return figure
