"""What the papers show beside their tables of accuracy, drawn from a finished sweep."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from idag_bench.output.figures import series
from idag_bench.output.files import write_figure
from idag_bench.output.table import Table
from idag_bench.studies.reproduce.judges import judge_views
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.selection import choose_runs
from idag_bench.studies.sweeps.study import FROM
from idag_data.sources.loading import read_source


def _chosen(folder: SweepFolder) -> dict[str, dict[str, list[Any]]]:
    """Returns each seed's selected run, by test domain and method."""
    runs = [(trial, folder.result(trial)) for trial in folder.trials()]
    found: Any = defaultdict(lambda: defaultdict(list))
    for (method, domain, _), choice in choose_runs(folder.description()["selection"], runs).items():
        found[domain][method].append(choice)
    return found


def _saved(figure: Figure, folder: SweepFolder, name: str) -> None:
    write_figure(folder.path / name, figure, 100)
    print(f"Drawn in {folder.path / name}")


def training_curves(folder: SweepFolder) -> None:
    """Draws iDAG's Figure D.1: the unseen domain's accuracy, and h, during training."""
    chosen = _chosen(folder)
    figure = Figure(figsize=(4.5 * len(chosen), 7), layout="constrained")
    columns = figure.subplots(2, len(chosen), squeeze=False, sharex=True, sharey="row").T
    for (top, bottom), (domain, methods) in zip(columns, chosen.items(), strict=True):
        for index, (method, choices) in enumerate(methods.items()):
            records = folder.run(choices[0].trial).records()
            steps, tested = series(records, "test")
            top.plot(steps, [100 * each["accuracy"] for each in tested], f"C{index}", label=method)
            bottom.plot(*series(records, "h"), f"C{index}")
        top.set_title(f"{domain} unseen, first seed", parse_math=False)
        top.set(ylabel="accuracy, %", ylim=(0, 100))
        bottom.set_yscale("symlog", linthresh=1e-6)
        bottom.set(xlabel="step", ylabel="h")
    for text in columns[0][0].legend(ncols=2).get_texts():
        text.set_parse_math(False)
    _saved(figure, folder, "figure-d1.png")


def single_domain_bars(folder: SweepFolder) -> None:
    """Draws RICE's Figure 3. A dashed line is the same method on all the training domains."""
    chosen = _chosen(folder)
    figure = Figure(figsize=(4 * len(chosen), 4), layout="constrained")
    panels = figure.subplots(1, len(chosen), squeeze=False, sharey=True)[0]
    for axes, (domain, methods) in zip(panels, chosen.items(), strict=True):
        means = {
            m: 100 * np.mean([c.scores["accuracy"] for c in own]) for m, own in methods.items()
        }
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
    _saved(figure, folder, "figure-3.png")


def times(folder: SweepFolder) -> Table:
    """Builds the time columns of iDAG's Tables D.1 and D.2."""
    seconds = defaultdict(list)
    for trial in folder.trials():
        if folder.result(trial):
            seconds[trial.method].append(folder.outcome(trial)["seconds"])
    rows = [[method, f"{np.mean(own):,.1f}"] for method, own in seconds.items()]
    note = "`idag bench step` separates the DAG layer's share."
    return Table("Mean time of a run", ["method", "seconds"], rows, [note])


def judged_views(folder: SweepFolder) -> Table | None:
    config = folder.run(folder.trials()[0]).settings()
    views = next((folder.path / "views").glob(f"*-unseen-{config.seed}"), None)
    return judge_views(read_source(config.data, config), views, config.steps) if views else None


EXTRAS: dict[str, Callable[[SweepFolder], Table | None]] = {
    "training-curves": training_curves,
    "single-domain-bars": single_domain_bars,
    "times": times,
    "judged-views": judged_views,
}
