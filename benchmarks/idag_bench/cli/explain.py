"""`idag explain`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from idag_bench import api
from idag_bench.cli import flags
from idag_bench.cli.finished_runs import open_model, reading_options


def explain(
    context: typer.Context,
    run: Annotated[Path, Argument(help="A run folder.")],
    data: flags.Data,
    out: Annotated[Path, Option(help="The page to write.", metavar="PAGE.html")],
    views: Annotated[
        list[str] | None,
        Option(
            help="Measure this view, as for train; repeatable. Default: the run's own and, for "
            "pictures, grey, recolour and flip.",
            metavar="NAME_OR_DIR",
        ),
    ] = None,
    plugin: flags.Plugin = None,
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
    """Write a page that shows what a run left out, and which pixels or columns it uses."""
    from idag_bench.applied.explaining.run import explain as explain_run

    with api.run_folder(run) as folder:
        model, options = open_model(folder, plugin), reading_options(context)
        print(explain_run(model, folder, data, options, views or [], out))
    print(f"The page is {out}.")
