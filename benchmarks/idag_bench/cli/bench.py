"""`idag bench`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

Json = Annotated[Path | None, Option(help="Also write the figures to this file.")]
Repeats = Annotated[int, Option(min=1, help="Timings behind each median.")]

bench = typer.Typer(help="Measure speed and accuracy beside peers.", no_args_is_help=True)


@bench.command("discovery")
def bench_discovery(
    nodes: Annotated[
        list[int] | None,
        Option(min=5, max=500, help="A graph size; repeatable. Default: 20, 100 and 200."),
    ] = None,
    json: Json = None,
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
    repeats: Repeats = 15,
    json: Json = None,
) -> None:
    """Time h and its gradient beside jax.scipy's expm and, if installed, PyTorch."""
    from idag_bench.speed.dag import run_benchmark

    run_benchmark(nodes or [65, 257, 513, 1025, 2049], repeats, json)


@bench.command("step")
def bench_step(
    case: Annotated[
        list[str] | None,
        Option(help="mlp, convnet, resnet18, scale or resnet50; repeatable. Default: the first 4."),
    ] = None,
    batch: Annotated[int | None, Option(min=1, help="Examples from each domain.")] = None,
    dtype: Annotated[str, Option(help="float32 or bfloat16.")] = "float32",
    repeats: Repeats = 15,
    json: Json = None,
) -> None:
    """Time a whole training step and, if PyTorch is installed, the same step there."""
    from idag_bench.speed.step import run_benchmark

    run_benchmark(case or ["mlp", "convnet", "resnet18", "scale"], batch, dtype, repeats, json)


@bench.command("input")
def bench_input(
    data: Annotated[
        Path | None, Option(help="A folder domain/class/image. Default: made-up JPEGs.")
    ] = None,
    batches: Annotated[int, Option(min=1, help="How many to time.")] = 40,
    json: Json = None,
) -> None:
    """Time the augmented image stream and, if PyTorch is installed, a DataLoader."""
    from idag_bench.speed.input import run_benchmark

    run_benchmark(data, batches, json)
