"""`idag bench`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

bench = typer.Typer(help="Measure speed and accuracy beside peers.", no_args_is_help=True)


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
