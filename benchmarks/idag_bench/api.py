"""The commands as Python functions. Each imports JAX only once its settings have been checked."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_origin

if TYPE_CHECKING:
    import pandas as pd

    from idag_bench.applied.explaining.run import Explanation
    from idag_bench.output.table import Table
    from idag_bench.runs.trained_model import TrainedModel
    from idag_bench.settings.components import RunConfig

Assignments = Mapping[str, Any] | Sequence[str]


def _hosts() -> Any:
    """Returns `idag_jax.training.hosts` if this process has joined others, and otherwise None."""
    if not (jax := sys.modules.get("jax")) or not jax.distributed.is_initialized():
        return None
    from idag_jax.training import hosts

    return hosts


def run_folder(path: str | os.PathLike[str], writing: bool = False) -> Any:
    """Returns a context that yields a run's folder or, for a `gs://` URL, a local copy of it."""
    is_url = str(path).lower().startswith("gs:")
    if writing and (hosts := _hosts()):
        hosts.check_same(lambda: {"whether --out is a bucket": is_url})
    if not is_url:
        return contextlib.nullcontext(Path(path))
    from idag_jax.training.buckets import local_copy

    return local_copy(Path(path), "config.json", writing)


def _resolve_run(
    options: dict[str, Any], out: Path, config: Any, assignments: Assignments, defaults: Any = ()
) -> Any:
    """Returns a run's config and its data. Any other setting overrides the `defaults`."""
    from idag_bench.runs.resuming import read_as_stored, stored_settings
    from idag_bench.settings.early import checked_names
    from idag_bench.settings.keywords import settings_from
    from idag_bench.settings.parsing import flatten, read_toml

    from_file = flatten(read_toml(Path(config), dict)) if config else {}
    settings = settings_from(options, assignments, dict(defaults) | from_file)
    checked_names(settings)
    from idag_bench.settings.resolve import resolve  # It imports JAX.

    return resolve(settings, functools.partial(read_as_stored, out), stored_settings(out))


class RunResult(dict[str, Any]):
    """The contents of `result.json`, with the run's `path` and `model`. It displays as a table."""

    def __init__(self, result: dict[str, Any], out: Any, folder: Path, config: "RunConfig") -> None:
        from idag_bench.runs.folder import RunFolder
        from idag_jax.training.buckets import url_of

        super().__init__(result)
        self.path = url_of(out) or Path(out)
        self._plugins = [plugin.value for plugin in config.components.plugins.values()]
        self._is_fit = RunFolder(folder).findings.exists()

    @functools.cached_property
    def model(self) -> "TrainedModel":
        return load_run(self.path, self._plugins)

    def _table(self) -> "Table":
        from idag_bench.studies.reports.tables import result_table, table_of

        if not self._is_fit:
            return result_table(self, None)
        with run_folder(self.path) as folder:
            return table_of(folder)

    def __repr__(self) -> str:
        from idag_bench.studies.reports.writing import rendered

        return rendered(self._table(), "text").rstrip()

    def _repr_html_(self) -> str:
        from idag_bench.output.pages import grid
        from idag_bench.output.table import warning_notes

        table = self._table()
        cells = grid(table.header, table.rows, table.text_columns)
        warnings = "".join(f"<p>{escape(note)}</p>" for note in warning_notes([self]))
        return f"<p><b>{escape(table.title)}</b></p>{cells}{warnings}"


def train(
    data: Any = None,
    *,
    out: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    set: Assignments = (),
    optimizer: Any = None,
    log: Callable[[dict[str, Any]], None] | None = None,
    **options: Any,
) -> RunResult:
    """Trains one model into a run folder, as `idag train` does. The same call again resumes it.

    Args:
        data: A path or a named set; a pandas data frame, with `label` and `domain`; or arrays, as
            `{"x": ..., "y": ..., "domain": ...}` or `(x, y, domain)`. With your own `backbone`,
            `x` may be integer token ids or a dict of arrays, which reach it unchanged.
        out: The run folder, which may be a `gs://` URL.
        config: A TOML file of settings, which the keywords override.
        set: Settings by key, such as `{"idag.temperature": 0.1}`. They override the keywords.
        optimizer: In place of Adam, any Optax optimiser, such as `optax.sgd(0.1)`. Or a function
            that builds one, such as `optax.adamw`, which is given the run's `learning_rate`, and
            its `weight_decay` if it takes that. Resuming needs the same one; predicting, none.
        log: Receives each record: `step` and the metrics' means and, where the step is validated,
            scores such as `validation_accuracy`.
        **options: The command's options, such as `algorithm`, `test_domain` or `steps`, and any
            setting without a dot, such as `learning_rate`. `algorithm`, `backbone` and `views`
            also take the objects themselves: an `AlgorithmSpec`, a Flax module, functions.

    Returns:
        What `result.json` holds, as a dictionary that displays as a table. Its `model` predicts.

    Raises:
        idag_data.InputError: For a mistake in the settings or the data. It names the cause.

    Example:
        >>> result = idag_bench.train(
        ...     patients, label="ill", domain="site", test_domain="c", algorithm="erm", steps=50,
        ...     learning_rate=0.01, out="first-run",
        ... )
        >>> result["test_domain"], result.model(patients).shape
        ('c', (300, 2))
    """
    with run_folder(out, writing=True) as folder:
        options |= {"data": data, "optimizer": optimizer}
        read = functools.partial(_resolve_run, options, folder, config, set)
        resolved, dataset = hosts.run_on_all(read) if (hosts := _hosts()) else read()
        from idag_bench.runs.train import train as train_run

        result, _ = train_run(resolved, dataset, folder, log=log)
        return RunResult(result, out, folder, resolved)


def fit(
    data: Any,
    *,
    out: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    set: Assignments = (),
    **options: Any,
) -> RunResult:
    """Fits the model for the next site and estimates how it will do there, as `idag fit` does.

    Args:
        data: A table or a folder of images, as for `train`.
        out: The run folder. It also gets `report.html`, and the figures behind it in `fit.json`.
        config: A TOML file of settings, which the keywords override.
        set: Settings by key. They override the keywords.
        **options: As for `train`, such as `label` and `domain`.

    Returns:
        What `train` returns. `report(out)` gives the scores to expect, beside scikit-learn's.

    Example:
        >>> result = idag_bench.fit(patients[:80], label="ill", domain="site", out="fitted")
        >>> result.model(patients).shape, list(idag_bench.report("fitted").columns)
        ((300, 2), ['worst site', 'mean', 'spread', 'worst'])
    """
    from idag_bench.settings.registry import DEFAULT

    defaults = {"algorithm": DEFAULT, "validation_share": 0.0}
    with run_folder(out, writing=True) as folder:
        resolved, dataset = _resolve_run(options | {"data": data}, folder, config, set, defaults)
        from idag_bench.applied.fitting.run import fit as fit_run

        return RunResult(fit_run(resolved, dataset, folder), out, folder, resolved)


def sweep(
    data: Any = None,
    *,
    out: str | os.PathLike[str],
    algorithm: Any = (),
    draws: int | None = None,
    seeds: int | None = None,
    selection: str | None = None,
    test_domain: Any = (),
    search: Mapping[str, Any] | None = None,
    diwa: str | Sequence[str] = (),
    shard: str = "0/1",
    batching: str = "auto",
    keep_weights: str | None = None,
    devices_per_trial: int = 1,
    config: str | os.PathLike[str] | None = None,
    set: Assignments = (),
    optimizer: Any = None,
    log: Callable[[dict[str, Any]], None] | None = None,
    **options: Any,
) -> "pd.DataFrame":
    """Compares algorithms over seeds, settings and held-out domains, as `idag sweep` does.

    The same call again trains only what is missing.

    Args:
        data: As for `train`.
        out: The sweep's folder.
        algorithm: A name or an `AlgorithmSpec`, or a list of them.
        draws: How many settings each seed tries, the defaults first. By default 20.
        seeds: How many seeds. By default 3.
        selection: "validation", "leave-one-domain-out", "last" or "oracle". By default the first,
            or the rule that the sweep in `out` already has.
        test_domain: The domain or domains to hold out. By default each in turn.
        search: The space to draw from, in place of the algorithms' own. By key: a list,
            "uniform(LOW, HIGH)" or "log10(LOW, HIGH)".
        diwa: "uniform", "greedy" or both. Each adds a row for the mean of the weights of a seed's
            draws: all of them, or those that do not lower the validation score.
        shard: "I/N" does only part I of N, counting from 0.
        batching: Whether trials share a program: "on", "off", or "auto" for whichever is faster.
        keep_weights: Which runs keep their checkpoints: the "selected" ones, which is the default
            for a new sweep, or "all". The sweep remembers it.
        devices_per_trial: How many devices share a trial's batches. The rest train other trials.
        config: A TOML file of settings, methods and a search space.
        set: Settings by key. Each method gets those that it reads.
        optimizer: As for `train`. The learning rate is searched only if it is a function, such as
            `optax.adamw`.
        log: Receives each trial's records, as for `train`, with its `method`, `test_domain`,
            `seed`, `draw` and `left_out`. With several devices, several threads call it.
        **options: As for `train`.

    Returns:
        The table that `report` gives.

    Example:
        >>> table = idag_bench.sweep(
        ...     patients, label="ill", domain="site", test_domain="c", algorithm=["erm"], steps=50,
        ...     draws=1, seeds=1, out="first-sweep",
        ... )
        >>> list(table.index), list(table.columns)
        (['erm'], ['c', 'average', 'worst'])
    """
    from idag_bench.settings.keywords import as_list, references, settings_from
    from idag_bench.settings.parsing import flatten, read_toml
    from idag_data.errors import choose

    table = {"draws": draws, "seeds": seeds, "selection": selection, "diwa": as_list(diwa) or None}
    others = ("search", "shard", "batching", "keep_weights", "devices_per_trial", "log")
    options |= {"data": data, "optimizer": optimizer}
    overrides = settings_from(options, set, {}, (*table, *others))
    table["test_domains"] = as_list(test_domain) or None
    batching = choose(batching, ("auto", "on", "off"), "batching")
    from idag_bench.studies.sweeps.runner import run_sweep
    from idag_bench.studies.sweeps.study import Study, parse_study, read_shard

    study = read_toml(Path(config), parse_study) if config else Study()
    study = dataclasses.replace(
        study,
        sweep=study.sweep | {key: value for key, value in table.items() if value is not None},
        search=study.search if search is None else flatten(search),
        overrides=overrides,
    ).with_algorithms(references(algorithm))
    run_sweep(study, Path(out), read_shard(shard), batching, keep_weights, devices_per_trial, log)
    return report(out)


def report(
    folder: str | os.PathLike[str],
    *,
    selection: str | None = None,
    score: str | None = None,
    every_run: bool = False,
    format: str | None = None,
    out: str | os.PathLike[str] | None = None,
    **unknown: Any,
) -> "pd.DataFrame":
    """Returns the results of a run or a sweep as a data frame, as `idag report` does.

    It trains nothing, and needs no plug-in.

    Args:
        folder: A run or a sweep.
        selection: For a sweep, another rule by which to choose among the draws.
        score: Which score to show. By default accuracy, from 0 to 1, or for regression the RMSE.
        every_run: For a sweep, a row for each trial, selected or not.
        format: With `out`: "text", "markdown", "latex", "csv" or "html". By default the file's
            suffix chooses.
        out: A file to write the report to as well. Only an earlier report is ever replaced.
        **unknown: Refused, with a suggestion.

    Returns:
        For a sweep, a row for each method and a column for each held-out domain, with the means
        over the seeds. For a run, a row for each domain. Its `attrs` hold the `title`, the
        `notes`, and the `standard_errors` by column and row.

    Example:
        >>> _ = idag_bench.train(
        ...     patients, label="ill", domain="site", algorithm="erm", steps=50, out="reported"
        ... )
        >>> list(idag_bench.report("reported").index)
        ['a', 'b', 'c', 'average', 'worst']
    """
    from idag_bench.studies.reports.saving import save_report
    from idag_bench.studies.reports.tables import table_of
    from idag_bench.studies.reports.writing import data_frame
    from idag_data.errors import choose

    for key in unknown:
        choose(key, ("selection", "score", "every_run", "format", "out"), "keyword")
    with run_folder(folder) as local:
        table = table_of(local, selection, score, every_run)
        if out:
            save_report(table, local, Path(out), format)
    return data_frame(table)


def explain(
    run: str | os.PathLike[str] | RunResult,
    data: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    views: Any = (),
    plugins: Sequence[Any] = (),
    **options: Any,
) -> "Explanation":
    """Shows what a run left out and which pixels or columns it uses, as `idag explain` does.

    Args:
        run: A run folder, or what `train` or `fit` returned.
        data: Labelled examples, in any form that `train` takes.
        out: A file to write the page to. Only an earlier such page is ever replaced.
        views: The views whose effect on the predictions to measure, as for `train`. By default
            the run's own and, for pictures, "grey", "recolour" and "flip".
        plugins: As for `load_run`.
        **options: How to read the data, such as `label` or `data_dir`, if not as in training.

    Returns:
        A dictionary with a `summary`, the label's `children`, and the model's `columns`, `pixels`
        and `views`. In a notebook it displays as the page, which is also its `html`.

    Example:
        >>> result = idag_bench.train(
        ...     patients, label="ill", domain="site", algorithm="erm", steps=50, out="explained"
        ... )
        >>> explanation = idag_bench.explain(result, patients, out="explained.html")
        >>> explanation["summary"]
        'Nothing was removed: erm does not look for effects of the label.'
        >>> sorted(each["column"] for each in explanation["columns"])
        ['age', 'dose']
    """
    from idag_bench.applied.explaining.run import explain as explain_run
    from idag_bench.settings.keywords import as_list, references
    from idag_bench.settings.parsing import checked, setting_types
    from idag_data.errors import choose
    from idag_data.options import Options

    kinds, reading = setting_types(Options), {}
    for key, value in options.items():
        key = choose(key, [*kinds, "out", "views", "plugins"], "keyword")
        reading[key] = as_list(value) if get_origin(kinds.get(key)) is tuple else value
    reading = checked({key: value for key, value in reading.items() if value is not None}, kinds)
    if isinstance(data, tuple):
        data = dict(zip(("x", "y", "domain"), data, strict=False))
    with run_folder(run.path if isinstance(run, RunResult) else run) as folder:
        model = run.model if isinstance(run, RunResult) else load_run(folder, plugins)
        page = None if out is None else Path(out)
        return explain_run(model, folder, data, reading, references(views), page)


def load_run(path: str | os.PathLike[str], plugins: Sequence[Any] = ()) -> "TrainedModel":
    """Opens the selected model of a run folder. It needs neither the training data nor a network.

    Args:
        path: The run folder, which may be a `gs://` URL.
        plugins: For a run with your own algorithm or backbone: the files or modules that define
            them, or the objects themselves. No other file is executed, whatever the run says.

    Returns:
        A model. Call it on a data frame, image paths or an array for [rows, classes]
        probabilities, or for regression [rows] targets. `classes` names the columns.

    Example:
        >>> _ = idag_bench.train(
        ...     patients, label="ill", domain="site", algorithm="erm", steps=50, out="to-open"
        ... )
        >>> idag_bench.load_run("to-open")({"age": 61, "dose": 2.0}).shape
        (1, 2)
    """
    from idag_bench.runs.trained_model import open_run
    from idag_bench.settings.keywords import as_list

    with run_folder(path) as folder:
        return open_run(folder, as_list(plugins))
