"""Checks with two classifiers that learned views change a digit's style and keep the digit."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import idag_data
import idag_jax
from idag_bench.output.table import Table
from idag_data import Dataset, Examples
from idag_data.views.learned import LearnedViews
from idag_jax.backbones import ConvNet
from idag_jax.core.optimizer import coupled_adam

_JUDGED = 5000


def colour_blind(images: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Replaces each pixel by its distance from the background, relative to a typical stroke's."""
    distance = np.linalg.norm(
        images - np.median(images, (1, 2), keepdims=True).astype("f"), axis=-1
    )
    stroke = np.quantile(distance, 0.97, axis=(1, 2), keepdims=True)
    return np.minimum(distance / np.maximum(stroke, 1), 1).astype("f")[..., None]


def _judge(domains: dict[str, Examples], classes: int, steps: int) -> Callable[[Any, Any], str]:
    algorithm = idag_jax.erm(
        ConvNet(instance_norm=False),
        task=idag_jax.Classification(classes),
        optimizer=coupled_adam(3e-3),
    )
    state = idag_jax.fit(algorithm, idag_data.training_batches(domains, 32), steps=steps).state

    def accuracy(x: Any, y: Any) -> str:
        batches = idag_data.evaluation_batches(Examples(x, np.broadcast_to(y, len(x))))
        return f"{100 * idag_jax.evaluate(algorithm, state, batches)['accuracy']:.1f}"

    return accuracy


def judge_views(dataset: Dataset, folder: Path, steps: int) -> Table:
    """Scores learned views with classifiers that were trained on other, real images."""
    learned = LearnedViews(folder)
    names = list(learned.description()["domains"])
    views: Any = learned.read(dataset, names, None)
    count = min(_JUDGED, len(dataset.domains[names[0]]) // 2)
    real: Any = {name: dataset.domains[name].take(slice(count, 5 * count)) for name in names}
    by_domain = {n: Examples(e.x, np.full_like(e.y, names.index(n))) for n, e in real.items()}
    domain_judge = _judge(by_domain, len(names), max(steps // 8, 1))
    blind = {name: Examples(colour_blind(each.x), each.y) for name, each in real.items()}
    digit_judge = _judge(blind, len(dataset.classes), steps)
    rows = []
    for source in names:
        held = dataset.domains[source].take(slice(count))
        for target, (view, _) in views[source].items():
            for kind, x in (("untranslated", held.x), ("translated", view[:count])):
                scores = domain_judge(x, names.index(target)), digit_judge(colour_blind(x), held.y)  # type: ignore[arg-type]
                rows.append([f"{source} → {target}", kind, *scores])
    header = ["views", "images", "taken for the target, %", "digit read right, %"]
    return Table(f"{count:,} images of each domain", header, rows, text_columns=2)
