"""`idag fit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from idag_bench import api
from idag_bench.cli import flags


def fit(
    context: typer.Context,
    data: Annotated[
        str, Argument(metavar="TABLE_OR_FOLDER", help="A table, an .npz, or domain/class/image.")
    ],
    out: Annotated[Path, Option(help="The run folder. It also gets report.html.")],
    label: flags.Label = None,
    domain: flags.Domain = None,
    ignore: flags.Ignore = None,
    keep: flags.Keep = None,
    categorical: flags.Categorical = None,
    missing: flags.Missing = None,
    decimal: flags.Decimal = None,
    date_order: flags.DateOrder = None,
    sheet: flags.Sheet = None,
    task: flags.Task = None,
    positive: flags.Positive = None,
    class_weights: flags.ClassWeights = None,
    test_domain: flags.TestDomain = None,
    train_domain: flags.TrainDomain = None,
    algorithm: Annotated[
        str | None, Option(help="For images, linear-probe or zero-shot in place of the blend.")
    ] = None,
    backbone: flags.Backbone = None,
    weights: flags.Weights = None,
    frozen: Annotated[bool, Option("--frozen", help="Images are always read this way.")] = False,
    views: flags.Views = None,
    data_dir: flags.DataDir = None,
    skip_unreadable: flags.SkipUnreadable = False,
    seed: flags.Seed = None,
    steps: Annotated[int | None, Option(hidden=True)] = None,  # So that train's flags carry over.
    config: flags.Config = None,
    set_: flags.Set = None,
) -> None:
    """Fit the best model for the next site, and say how well it should do there."""
    result = api.fit(set=set_ or [], **flags.given(context.params, "set_"))
    from idag_bench.applied.fitting import findings
    from idag_bench.output.formats import show
    from idag_bench.output.summaries import show_result
    from idag_bench.runs.folder import RunFolder

    with api.run_folder(out) as local:
        stored = findings.read_findings(folder := RunFolder(local))
    show_result(result)
    columns = [findings.columns_table(stored)] if stored["columns"] else []
    for table in (*columns, findings.summary_table(stored)):
        print()
        show(table)
    page = f"{result.path}/{folder.page.name}"
    print(f"\nThe report is {page}, and `idag predict` takes this run folder.")
