"""The `idag` command. Each command imports what it needs, so that `--help` is instant."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from idag_bench import flags
from idag_bench.console import say

app = typer.Typer(
    help="Train models that work on domains they never saw, with iDAG and RICE.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
bench = typer.Typer(help="Measure speed and accuracy beside peers.", no_args_is_help=True)
app.add_typer(bench, name="bench")


@app.command()
def demo(
    out: Annotated[Path, Option(help="Folder for the runs and the picture.")] = Path("idag-demo"),
    steps: Annotated[int | None, Option(help="Steps for each method.")] = None,
) -> None:
    """Train ERM, iDAG and RICE on a few coloured digits. Needs no network."""
    from idag_bench.demo import run_demo

    run_demo(out, steps)


@app.command()
def train(
    context: typer.Context,
    out: Annotated[Path, Option(help="The run folder. The same command again resumes it.")],
    data: flags.Data = None,
    algorithm: Annotated[
        str | None, Option(help="idag, idag-drift, idag-features, rice, idag+rice or erm.")
    ] = None,
    test_domain: Annotated[str | None, Option(help="The domain to hold out.")] = None,
    train_domain: Annotated[
        list[str] | None, Option(help="Train on this domain; repeatable. Default: all the others.")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(help="linear, mlp, convnet, resnet18, resnet50, dinov2-small or vit-base."),
    ] = None,
    weights: Annotated[
        str | None, Option(help="A safetensors file, a Hugging Face repository, or none.")
    ] = None,
    frozen: Annotated[
        bool, Option("--frozen", help="Train on the backbone's cached features: fast on a laptop.")
    ] = False,
    steps: Annotated[int | None, Option(help="The step to stop at.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the data, the split and the model.")] = None,
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    select_by: Annotated[
        str | None,
        Option(help="accuracy, balanced_accuracy, auc, calibration_error, loss, rmse, mae or r2."),
    ] = None,
    data_dir: flags.DataDir = None,
    skip_unreadable: flags.SkipUnreadable = False,
    label: flags.Label = None,
    domain: flags.Domain = None,
    ignore: flags.Ignore = None,
    categorical: flags.Categorical = None,
    missing: flags.Missing = None,
    decimal: flags.Decimal = None,
    task: Annotated[str | None, Option(help="classification or regression.")] = None,
    positive: flags.Positive = None,
    class_weights: Annotated[
        list[str] | None, Option(metavar="WEIGHTS", help="balanced, or CLASS=WEIGHT; repeatable.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings.")] = None,
    set_: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="One setting, such as idag.temperature=0.1."),
    ] = None,
) -> None:
    """Train one model. --set overrides the flags, and they override --config."""
    from idag_bench import run
    from idag_bench.config import read_assignments, read_toml
    from idag_bench.defaults import resolve
    from idag_bench.report import show_result

    settings = read_toml(config) if config else {}
    settings |= flags.given(context.params, "out", "config", "set_") | read_assignments(set_ or [])
    say("Reading the data")
    result, _ = run.train(*resolve(settings), out)
    show_result(result)


@app.command()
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
) -> None:
    """Print CSV: input,label,probability, with a row for each image or table row."""
    from idag_bench import load_run, predict
    from idag_bench.config import checked

    model = load_run(run)
    options = checked(flags.given(context.params, "run", "inputs", "probabilities", "class_shares"))
    shares = predict.read_shares(model, class_shares or [])
    predict.predict(model, inputs, options, shares, probabilities)


@app.command()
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
    positive: flags.Positive = None,
) -> None:
    """Score a run on labelled data, by domain. A table is read as it was for training."""
    from idag_bench import load_run, predict
    from idag_bench.config import checked
    from idag_bench.files import write_json
    from idag_bench.report import show_scores
    from idag_bench.run_folder import RunFolder

    model, trained = load_run(run), RunFolder(run).description()["train_domains"]
    options = checked(flags.given(context.params, "run", "test_domain", "class_shares", "json"))
    shares = predict.read_shares(model, class_shares or [])
    scores = predict.evaluate(model, options["data"], test_domain or [], options, shares)
    show_scores(scores, {name: "trained on" if name in trained else "" for name in scores})
    if json:
        write_json(json, {"format_version": 1, "step": int(model.state.step), "scores": scores})


@app.command()
def discover(
    context: typer.Context,
    table: Annotated[Path, Argument(help="A .csv, .tsv, .parquet or .xlsx file.")],
    out: Annotated[Path, Option(help="Folder for edges.csv, graph.png and discovery.json.")],
    domain: flags.Domain = None,
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="Find this column's causes, and fit it on them.")
    ] = None,
    score: Annotated[
        str | None,
        Option(help="invariance (the default with --domain), likelihood or least-squares."),
    ] = None,
    forbid: Annotated[
        list[str] | None, Option(metavar="'A->B'", help="Rule an edge out; * is any column.")
    ] = None,
    require: Annotated[
        list[str] | None, Option(metavar="'A->B'", help="Insist on an edge.")
    ] = None,
    threshold: Annotated[float, Option(min=0, help="Drop edges no heavier than this.")] = 0.0,
    bootstrap: Annotated[
        int | None,
        Option(min=0, help="Resamples for the confidence. Default: 100, or 20 over 30 variables."),
    ] = None,
    truth: Annotated[
        Path | None, Option(help="A known graph to compare with: a table of cause and effect.")
    ] = None,
    search: Annotated[
        bool, Option(help="Polish the continuous solver's graph by a search over orderings.")
    ] = True,
    seed: Annotated[int, Option(min=0, help="Seeds the search and the bootstrap.")] = 0,
    ignore: flags.Ignore = None,
    categorical: flags.Categorical = None,
    missing: flags.Missing = None,
    decimal: flags.Decimal = None,
    positive: flags.Positive = None,
) -> None:
    """Learn which of a table's columns cause which."""
    from idag_bench import discover
    from idag_bench.config import checked, data_options
    from idag_data.errors import choose
    from idag_data.tables.variables import read_variables
    from idag_jax.dag.discovery.inputs import MAX_VARIABLES, SCORES

    reading = ("domain", "ignore", "categorical", "missing", "decimal", "positive")
    given = flags.given({key: context.params[key] for key in reading} | {"label": target})
    variables = read_variables(table, data_options(checked(given)), MAX_VARIABLES)
    discover.discover(
        variables,
        out,
        bootstrap,
        truth,
        score=score and choose(score, SCORES, "score"),
        forbidden=discover.read_edges(forbid or [], variables),
        required=discover.read_edges(require or [], variables),
        threshold=threshold,
        search=search,
        seed=seed,
    )


@bench.command("discovery")
def bench_discovery(
    nodes: Annotated[
        list[int] | None,
        Option(min=5, max=500, help="A graph size; repeatable. Default: 20, 100 and 200."),
    ] = None,
    json: Annotated[Path | None, Option(help="Also write the figures to this file.")] = None,
) -> None:
    """Time DAG discovery and score its graphs, beside dagma if that is installed."""
    from idag_bench.speed.discovery import run_benchmark

    run_benchmark(nodes or [20, 100, 200], json)


@bench.command("dag")
def bench_dag(
    nodes: Annotated[
        list[int] | None,
        Option(min=3, max=4097, help="A graph size; repeatable. Default: 65 to 2,049."),
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Timings behind each median.")] = 15,
    json: Annotated[Path | None, Option(help="Also write the figures to this file.")] = None,
) -> None:
    """Time h and its gradient beside jax.scipy's expm and, if installed, PyTorch."""
    from idag_bench.speed.dag import run_benchmark

    run_benchmark(nodes or [65, 257, 513, 1025, 2049], repeats, json)


def _mistakes() -> tuple[type[Exception], ...]:
    """The errors that a user can mend, imported only once there is one."""
    from idag_data import InputError
    from idag_jax.backbones.weights import WeightsError
    from idag_jax.training.checkpoint import CheckpointError

    return InputError, WeightsError, CheckpointError, OSError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A narrow code page must not lose a result.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="idag")
    except Exception as error:
        if not isinstance(error, _mistakes()):
            raise
        say(f"Error: {error}")
        sys.exit(1)
