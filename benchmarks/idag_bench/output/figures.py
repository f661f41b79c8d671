"""Pictures of data, of training and of graphs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from idag_bench.output import diagram
from idag_data import Dataset

Records = list[dict[str, Any]]

_MOST_NAMED_BARS = 30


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
    having = [record for record in records if key in record]
    return [record["step"] for record in having], [record[key] for record in having]


def _draw_h(axes: Axes, records: Records) -> None:
    axes.plot(*series(records, "h"), color="C1")
    axes.set_yscale("symlog", linthresh=1e-6)
    axes.set(title="iDAG's acyclicity h; 0 is a DAG", xlabel="step", ylim=(0, None))


def learned_graph(
    graph: diagram.Diagram, mask: NDArray[Any], names: list[str], records: Records
) -> Figure:
    figure = Figure(figsize=(12, 8), layout="constrained")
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
            _draw_h(axes, records)
        else:
            axes.semilogy(*series(records, key))
            axes.set(title="The penalty c", xlabel="step")
    return figure


def demo(panels: list[tuple[str, Dataset, dict[str, float]]], graph: diagram.Diagram) -> Figure:
    """Draws each title's data and its methods' unseen accuracies, and then iDAG's graph."""
    figure = Figure(figsize=(12, 10), layout="constrained")
    figure.suptitle("idag demo: a small demonstration on 1,797 digits, with one seed")
    *rows, last = figure.subfigures(len(panels) + 1, squeeze=False)[:, 0]
    for row, (title, dataset, accuracies) in zip(rows, panels, strict=True):
        data, scores = row.subplots(1, 2, width_ratios=(2, 1))
        _draw_examples(data, dataset)
        data.set_title(title)
        heights = [100 * each for each in accuracies.values()]
        scores.bar_label(scores.bar(list(accuracies), heights, color=["C7", "C0"]), fmt="%.1f")
        scores.set(title="Accuracy on the unseen domain, %", ylim=(0, 105))
    diagram.draw(last.subplots(), graph)
    return figure


def as_rgb(image: NDArray[Any]) -> NDArray[Any]:
    """Shows one channel as grey, two as red and green, and of more the first three."""
    return np.dstack([image] * 3 if image.shape[-1] == 1 else [image, 0 * image])[..., :3]


def contact_sheet(rows: list[tuple[str, NDArray[Any]]]) -> Figure:
    """Draws a row of images for each title."""
    figure = Figure(figsize=(10, 1.1 * len(rows)), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(len(rows)), rows, strict=True):
        axes.imshow(as_rgb(np.hstack(list(images))), interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False, anchor="W")
        axes.set_ylabel(title, rotation=0, ha="right", va="center", parse_math=False)
    return figure


def curves(records: Records, result: dict[str, Any]) -> Figure:
    """Draws the training loss and each domain's validation score, and marks the selected step."""
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    training, validation = figure.subplots(1, 2)
    training.plot(*series(records, "supervised"))
    training.set(title="Supervised training loss", xlabel="step")
    by = "loss" if result["selection"] == "swad" else result["select_by"]
    steps, scores = series(records, "validation")
    names = [
        n
        for n in result.get("validation_domains", result["train_domains"])
        if n in result["scores"]
    ]
    lines = [
        validation.plot(steps, np.array([at[n][by] for at in scores], float), ".-")[0]
        for n in names
    ]
    if averaged := result.get("swad"):
        validation.axvspan(averaged["first_step"], averaged["last_step"], color="grey", alpha=0.15)
    else:
        validation.axvline(result["step"], color="grey", linestyle=":")
    validation.set(title=f"Validation {by}; the selection is in grey", xlabel="step")
    for text in validation.legend(lines[:10], names[:10]).get_texts():
        text.set_parse_math(False)
    return figure
