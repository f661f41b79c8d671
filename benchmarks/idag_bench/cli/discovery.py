"""`idag discover`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from idag_bench.cli import flags


def discover(
    context: typer.Context,
    table: Annotated[Path, Argument(help="A .csv, .tsv, .parquet or .xlsx file.")],
    out: Annotated[Path, Option(help="Folder for the edges, the drawing and the findings.")],
    domain: flags.Domain = None,
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="Find this column's causes, and fit it on them.")
    ] = None,
    score: Annotated[
        str | None,
        Option(help="invariance (the default with --domain), likelihood or least-squares."),
    ] = None,
    mechanisms: Annotated[
        str, Option(help="linear, curves, or auto: curves if they help on held-out rows.")
    ] = "auto",
    kind: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=KIND", help="continuous, binary, categorical, ordinal or count."),
    ] = None,
    intervened: Annotated[
        list[str] | None,
        Option(metavar="SITE=VARIABLE", help="An experiment set this variable in this domain."),
    ] = None,
    false_discovery_rate: Annotated[
        float | None, Option(help="The share of the kept edges that may be false, such as 0.1.")
    ] = None,
    forbid: Annotated[
        list[str] | None, Option(metavar="'A->B'", help="Forbid an edge; * is any column.")
    ] = None,
    require: Annotated[list[str] | None, Option(metavar="'A->B'", help="Require an edge.")] = None,
    threshold: Annotated[float, Option(min=0, help="Drop weights of this size or less.")] = 0.0,
    bootstrap: Annotated[
        int | None,
        Option(min=0, help="Bootstrap resamples. Default: 100, or 20 with over 30 variables."),
    ] = None,
    truth: Annotated[
        Path | None, Option(help="A known graph to compare with: a table of cause and effect.")
    ] = None,
    search: Annotated[
        bool, Option(help="Improve the continuous solver's graph by a search over orderings.")
    ] = True,
    seed: Annotated[int, Option(min=0, help="Seeds the search and the bootstrap.")] = 0,
    ignore: flags.Ignore = None,
    keep: flags.Keep = None,
    categorical: flags.Categorical = None,
    missing: flags.Missing = None,
    decimal: flags.Decimal = None,
    date_order: flags.DateOrder = None,
    sheet: flags.Sheet = None,
    positive: flags.Positive = None,
) -> None:
    """Learn which of a table's columns cause which."""
    from idag_bench.applied.discover import knowledge, run
    from idag_bench.settings.config import data_options
    from idag_data.errors import choose
    from idag_data.tables.variables import read_variables
    from idag_jax.dag.discovery.inputs import MAX_VARIABLES, SCORES
    from idag_jax.dag.discovery.learn import MECHANISMS

    run.check_destination(out, [table])
    options = data_options(flags.given(context.params | {"label": target}))
    variables = read_variables(table, options, MAX_VARIABLES)
    run.discover(
        variables,
        out,
        bootstrap,
        truth,
        score=score and choose(score, SCORES, "score"),
        forbidden=knowledge.read_edges(forbid or [], variables),
        required=knowledge.read_edges(require or [], variables),
        mechanisms=choose(mechanisms, MECHANISMS, "kind of mechanism"),
        kinds=knowledge.read_kinds(kind or [], variables),
        intervened=knowledge.read_experiments(intervened or [], variables),
        false_discovery_rate=false_discovery_rate,
        threshold=threshold,
        search=search,
        seed=seed,
    )
