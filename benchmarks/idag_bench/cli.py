"""The `idag` command. Each command imports what it needs, so that `--help` is instant."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from idag_bench.console import say
from idag_data.errors import InputError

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
    out: Annotated[Path, Option(help="The run folder. The same command again resumes it.")],
    data: Annotated[
        str | None, Option(help="colored-mnist, palette-mnist, rotated-mnist or palette-digits.")
    ] = None,
    algorithm: Annotated[str | None, Option(help="idag, rice, idag+rice or erm.")] = None,
    test_domain: Annotated[str | None, Option(help="The domain to hold out.")] = None,
    train_domain: Annotated[
        list[str] | None, Option(help="Train on this domain; repeatable. Default: all the others.")
    ] = None,
    backbone: Annotated[str | None, Option(help="linear, mlp or convnet.")] = None,
    steps: Annotated[int | None, Option(help="The step to stop at.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the data, the split and the model.")] = None,
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    data_dir: Annotated[str | None, Option(help="Where a named set's files are.")] = None,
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

    flags = {
        "data": data,
        "algorithm": algorithm,
        "test_domain": test_domain,
        "train_domains": train_domain or None,
        "backbone": backbone,
        "steps": steps,
        "seed": seed,
        "checkpoint_every": checkpoint_every,
        "data_dir": data_dir,
    }
    settings = read_toml(config) if config else {}
    settings |= {key: value for key, value in flags.items() if value is not None}
    result, _ = run.train(resolve(settings | read_assignments(set_ or [])), out)
    show_result(result)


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


def main() -> None:
    try:
        app(prog_name="idag")
    except (InputError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
