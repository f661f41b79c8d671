"""`idag predict`, `idag evaluate` and `idag report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from idag_bench.cli import flags


def predict(
    context: typer.Context,
    run: Annotated[Path, Argument(help="A run folder.")],
    inputs: Annotated[list[Path], Argument(help="Images, folders of them, tables or .npz files.")],
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for every class.")
    ] = False,
    class_shares: flags.ClassShares = None,
    missing: flags.Missing = None,
    decimal: flags.Decimal = None,
    date_order: flags.DateOrder = None,
    sheet: flags.Sheet = None,
) -> None:
    """Print CSV: input,label,probability, with a row for each image or table row."""
    from idag_bench import load_run, predict
    from idag_bench.settings.parsing import checked

    model = load_run(run)
    options = checked(flags.given(context.params, "run", "inputs", "probabilities", "class_shares"))
    shares = predict.read_shares(model, class_shares or [])
    predict.predict(model, inputs, options, shares, probabilities)


def evaluate(
    context: typer.Context,
    run: Annotated[Path, Argument(help="A run folder.")],
    data: flags.Data,
    test_domain: Annotated[
        list[str] | None, Option(help="Score only this domain; repeatable.")
    ] = None,
    class_shares: flags.ClassShares = None,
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
    from idag_bench import load_run, predict
    from idag_bench.settings.parsing import checked
    from idag_bench.output.files import write_json
    from idag_bench.runs.folder import RunFolder
    from idag_bench.output.summaries import show_scores

    model, trained = load_run(run), RunFolder(run).description()["train_domains"]
    options = checked(flags.given(context.params, "run", "test_domain", "class_shares", "json"))
    shares = predict.read_shares(model, class_shares or [])
    scores = predict.evaluate(model, options["data"], test_domain or [], options, shares)
    show_scores(scores, {name: "trained on" if name in trained else "" for name in scores})
    if json:
        write_json(json, {"format_version": 1, "step": int(model.state.step), "scores": scores})


def report(
    folder: Annotated[Path, Argument(metavar="RUN_OR_SWEEP")],
    format: Annotated[str, Option(help="text, markdown, latex, csv or html.")] = "text",
    out: Annotated[Path | None, Option(help="Write it to this file, and not to stdout.")] = None,
    selection: flags.Selection = None,
    score: Annotated[str | None, Option(help="Default: accuracy, or for regression rmse.")] = None,
    every_run: Annotated[
        bool, Option("--every-run", help="List each run of a sweep, selected or not.")
    ] = False,
) -> None:
    """Print a table: mean ± standard error by held-out domain, the average and the worst."""
    from idag_bench.reports.writing import write_report

    write_report(folder, format, out, selection, score, every_run)
