"""`idag predict`, `idag evaluate` and `idag report`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from idag_bench import api
from idag_bench.cli import flags
from idag_bench.output.console import say


def open_model(run: Path, plugins: list[str] | None) -> Any:
    """Returns a run's model, and prints any warnings from opening it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model = api.load_run(run, plugins or [])
    for warning in caught:
        say(f"Warning: {warning.message}")
    return model


def reading_options(context: typer.Context) -> dict[str, Any]:
    """Returns the options that the user gave on how to read the data."""
    from idag_bench.settings.parsing import checked, setting_types
    from idag_data.options import Options

    kinds = setting_types(Options)
    return checked({k: v for k, v in flags.given(context.params).items() if k in kinds}, kinds)


def predict(
    context: typer.Context,
    run: Annotated[Path, Argument(help="A run folder.")],
    inputs: Annotated[
        list[Path], Argument(help="Images, folders or listings of them, tables or .npz files.")
    ],
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for every class.")
    ] = False,
    coverage: Annotated[
        float | None,
        Option(help="Add a set, or lower and upper, that holds the label this often, such as 0.9."),
    ] = None,
    class_shares: flags.ClassShares = None,
    plugin: flags.Plugin = None,
    missing: flags.Missing = None,
    decimal: flags.Decimal = None,
    date_order: flags.DateOrder = None,
    sheet: flags.Sheet = None,
) -> None:
    """Print CSV: input,label,probability, with a row for each image or table row."""
    from idag_bench.runs import predict

    model = open_model(run, plugin)
    options = reading_options(context)
    shares = predict.read_shares(model, class_shares or [])
    predict.predict(model, inputs, options, shares, probabilities, coverage)


def evaluate(
    context: typer.Context,
    run: Annotated[Path, Argument(help="A run folder.")],
    data: flags.Data,
    test_domain: Annotated[
        list[str] | None, Option(help="Score only this domain; repeatable.")
    ] = None,
    split: Annotated[
        str | None, Option(help="train, val, test or all. Default: test, if any row is marked so.")
    ] = None,
    class_shares: flags.ClassShares = None,
    plugin: flags.Plugin = None,
    json: Annotated[Path | None, Option(help="Also write the scores to this file.")] = None,
    data_dir: flags.DataDir = None,
    skip_unreadable: flags.SkipUnreadable = False,
    label: flags.Label = None,
    domain: flags.Domain = None,
    ignore: flags.Ignore = None,
    missing: flags.Missing = None,
    decimal: flags.Decimal = None,
    date_order: flags.DateOrder = None,
    sheet: flags.Sheet = None,
    positive: flags.Positive = None,
) -> None:
    """Score a run on labelled data, by domain. A table is read as it was for training."""
    from idag_bench.output.destinations import check_file, is_versioned_json
    from idag_bench.output.files import prepare_destination, write_json
    from idag_bench.output.summaries import show_scores, show_worst_group
    from idag_bench.runs import evaluation, predict
    from idag_bench.runs.folder import RunFolder
    from idag_bench.runs.sources import data_folders

    def is_scores(path: Path) -> bool:
        return is_versioned_json(path, "step", "scores") and not is_versioned_json(
            path, "algorithm"
        )

    if json:
        check_file(json, "evaluate", is_scores, data_folders(data), "--json")
    with api.run_folder(run) as folder:
        model, trained = (
            open_model(folder, plugin),
            RunFolder(folder).description()["train_domains"],
        )
    options = reading_options(context)
    shares = predict.read_shares(model, class_shares or [])
    scored = evaluation.evaluate(model, data or "", test_domain or [], options, shares, split)
    roles = {name: "trained on" if name in trained else "" for name in scored["scores"]}
    whole = scored["split"] == "all"
    show_scores(scored["scores"], roles if whole else dict.fromkeys(roles, scored["split"]))
    show_worst_group(scored["groups"])
    if json:
        scores = {"format_version": 1, "step": int(model.state.step), **scored}
        write_json(prepare_destination(json), scores)


def report(
    folder: Annotated[Path, Argument(metavar="RUN_OR_SWEEP")],
    format: Annotated[
        str | None,
        Option(help="text, markdown, latex, csv or html. Default: by the suffix of --out."),
    ] = None,
    out: Annotated[Path | None, Option(help="Write it to this file, and not to stdout.")] = None,
    selection: flags.Selection = None,
    score: Annotated[str | None, Option(help="Default: accuracy, or for regression rmse.")] = None,
    every_run: Annotated[
        bool, Option("--every-run", help="List each run of a sweep, selected or not.")
    ] = False,
) -> None:
    """Print a table: mean ± standard error by held-out domain, the average and the worst."""
    from idag_bench.studies.reports.saving import save_report
    from idag_bench.studies.reports.tables import table_of
    from idag_bench.studies.reports.writing import rendered

    with api.run_folder(folder) as local:
        table = table_of(local, selection, score, every_run)
        if out:
            save_report(table, local, out, format)
        else:
            print(rendered(table, format or "text"), end="")
