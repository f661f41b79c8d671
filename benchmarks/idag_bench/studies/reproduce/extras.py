"""The figures and tables that the papers show beside accuracy, made from a finished sweep."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import idag_data
import idag_jax
from idag_bench.output.figures import new_figure, series
from idag_bench.output.files import write_figure
from idag_bench.output.table import Table
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.selection import SelectedRun, select_runs
from idag_bench.studies.sweeps.trials import FROM, group_by
from idag_data import Examples
from idag_data.sources.loading import read_source
from idag_data.views.learned import LearnedViews
from idag_jax.backbones import ConvNet
from idag_jax.core.optimizer import coupled_adam

FIGURES = _CURVES, _BARS = "figure-d1.png", "figure-3.png"
_MAX_JUDGED_IMAGES = 5000


def _selected(folder: SweepFolder) -> dict[str, dict[str, list[SelectedRun]]]:
    """Returns each seed's selected run, by test domain and method."""
    runs = select_runs(folder.description()["selection"], folder.results()).values()
    domains = group_by(runs, lambda run: run.trial.test_domain).items()
    return {name: group_by(group, lambda run: run.trial.method) for name, group in domains}


def _save(figure: Figure, folder: SweepFolder, name: str) -> None:
    write_figure(folder.path / name, figure, 100)
    print(f"The figure is {folder.path / name}")


def training_curves(folder: SweepFolder) -> None:
    """Draws iDAG's Figure D.1: the unseen domain's accuracy, and h, during training."""
    selected = _selected(folder)
    figure = new_figure(4.5 * len(selected), 7)
    columns = figure.subplots(2, len(selected), squeeze=False, sharex=True, sharey="row").T
    for (top, bottom), (domain, methods) in zip(columns, selected.items(), strict=True):
        for index, (method, runs) in enumerate(methods.items()):
            records = folder.run(runs[0].trial).records()
            steps, tested = series(records, "test")
            top.plot(steps, [100 * s["accuracy"] for s in tested], f"C{index}", label=method)
            bottom.plot(*series(records, "h"), f"C{index}")
        top.set_title(f"{domain} unseen, first seed", parse_math=False)
        top.set(ylabel="accuracy, %", ylim=(0, 100))
        bottom.set_yscale("symlog", linthresh=1e-6)
        bottom.set(xlabel="step", ylabel="h")
    for text in columns[0][0].legend(ncols=2).get_texts():
        text.set_parse_math(False)
    _save(figure, folder, _CURVES)


def single_domain_bars(folder: SweepFolder) -> None:
    """Draws RICE's Figure 3. A dashed line is the same method on all the training domains."""
    selected = _selected(folder)
    figure = new_figure(4 * len(selected), 4)
    panels = figure.subplots(1, len(selected), squeeze=False, sharey=True)[0]
    for axes, (domain, methods) in zip(panels, selected.items(), strict=True):
        means = {m: 100 * np.mean([r.scores["accuracy"] for r in methods[m]]) for m in methods}
        alone = [method.partition(FROM)[::2] for method in means if FROM in method]
        names, sources = (list(dict.fromkeys(part)) for part in zip(*alone, strict=True))
        for index, name in enumerate(names):
            places = np.arange(len(sources)) + 0.8 * (index + 0.5) / len(names) - 0.4
            heights = [means.get(name + FROM + source, np.nan) for source in sources]
            axes.bar(places, heights, 0.8 / len(names), color=f"C{index}", label=name)
            axes.axhline(means.get(name, np.nan), color=f"C{index}", linestyle="--")
        axes.set_xticks(range(len(sources)), sources, parse_math=False)
        axes.set_title(f"{domain} unseen", parse_math=False)
        axes.set(xlabel="the training domain", ylim=(0, 100))
    panels[0].set_ylabel("accuracy, %")
    panels[0].legend(loc="lower left")
    _save(figure, folder, _BARS)


def times(folder: SweepFolder) -> Table:
    """Returns the time columns of iDAG's Tables D.1 and D.2."""
    rows, finished = [], filter(folder.result, folder.trials())
    for method, trials in group_by(finished, lambda trial: trial.method).items():
        rows.append([method, f"{np.mean([folder.outcome(t)['seconds'] for t in trials]):,.1f}"])
    note = "`idag bench step` shows how much of a step is the DAG layer's."
    return Table("Mean time of a run", ["method", "seconds"], rows, [note])


def _colour_blind(images: Any) -> NDArray[np.float32]:
    """Replaces each pixel by its distance from the background, relative to a typical stroke's."""
    background = np.median(images, (1, 2), keepdims=True).astype("f")
    distance = np.linalg.norm(images - background, axis=-1)
    stroke = np.quantile(distance, 0.97, axis=(1, 2), keepdims=True)
    return np.minimum(distance / np.maximum(stroke, 1), 1).astype("f")[..., None]


def _train_judge(domains: dict[str, Examples], classes: int, steps: int) -> Callable[..., str]:
    """Trains a classifier, and returns a function that gives its accuracy on `x, y` in per cent."""
    network, task = ConvNet(instance_norm=False), idag_jax.Classification(classes)
    algorithm = idag_jax.erm(network, task=task, optimizer=coupled_adam(3e-3))
    state = idag_jax.fit(algorithm, idag_data.training_batches(domains, 32), steps=steps).state

    def accuracy(x: Any, y: Any) -> str:
        batches = idag_data.evaluation_batches(Examples(x, np.broadcast_to(y, len(x))))
        return f"{100 * idag_jax.evaluate(algorithm, state, batches)['accuracy']:.1f}"

    return accuracy


def judged_views(folder: SweepFolder) -> Table | None:
    """Checks that learned views change a digit's domain and keep its class.

    Two classifiers judge them, which were trained on other, real images.
    """
    config = folder.run(folder.trials()[0]).settings()
    if not (path := next((folder.path / "views").glob(f"*-unseen-{config.seed}"), None)):
        return None
    dataset, learned = read_source(config.data, config), LearnedViews(path)
    names = list(learned.description()["domains"])
    views: Any = learned.read(dataset, names, None)
    count = min(_MAX_JUDGED_IMAGES, len(dataset.domains[names[0]]) // 2)
    real = {name: dataset.domains[name].take(slice(count, 5 * count)) for name in names}
    by_domain = {n: Examples(e.x, np.full_like(e.y, names.index(n))) for n, e in real.items()}
    domain_judge = _train_judge(by_domain, len(names), max(config.steps // 8, 1))
    blind = {name: Examples(_colour_blind(e.x), e.y) for name, e in real.items()}
    digit_judge, rows = _train_judge(blind, len(dataset.classes), config.steps), []
    for source in names:
        held = dataset.domains[source].take(slice(count))
        for target, (view, _) in views[source].items():
            for kind, x in (("untranslated", held.x), ("translated", view[:count])):
                scores = domain_judge(x, names.index(target)), digit_judge(_colour_blind(x), held.y)
                rows.append([f"{source} → {target}", kind, *scores])
    header = ["views", "images", "taken for the target, %", "digit read right, %"]
    return Table(f"{count:,} images of each domain", header, rows, text_columns=2)


EXTRAS: dict[str, Callable[[SweepFolder], Table | None]] = {
    "training-curves": training_curves,
    "single-domain-bars": single_domain_bars,
    "times": times,
    "judged-views": judged_views,
}
