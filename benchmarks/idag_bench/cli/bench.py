"""The options of `idag bench`. Each command imports its benchmark only when it runs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

Json = Annotated[Path | None, Option(help="Also write the figures to this file.")]
Repeats = Annotated[int, Option(min=1, help="How many timings to take the median of.")]

bench = typer.Typer(help="Compare speed and accuracy with other packages.", no_args_is_help=True)


@bench.command("discovery")
def bench_discovery(
    part: Annotated[
        list[str] | None,
        Option(help="sizes, tables, confidence or empty; repeatable. Default: all."),
    ] = None,
    nodes: Annotated[
        list[int] | None,
        Option(min=5, max=500, help="Run only these sizes; repeatable. Default: 20, 100 and 200."),
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Graphs per figure, except in sizes.")] = 5,
    peer: Annotated[
        list[str] | None,
        Option(help="dagma, dagma-mlp, pc, ges or none; repeatable. Default: all installed."),
    ] = None,
    json: Json = None,
) -> None:
    """Time DAG discovery and score its graphs, beside dagma and causal-learn if installed."""
    from idag_bench.speed.discovery import run_benchmark

    parts = part or (["sizes"] if nodes else [])
    run_benchmark(parts, nodes or [20, 100, 200], seeds, peer or [], json)


@bench.command("dag")
def bench_dag(
    constraint: Annotated[
        list[str] | None,
        Option(
            help="exponential, log_det, polynomial, spectral, sparse (spectral on a sparse graph), "
            "low_rank, or your own function of A as FILE.py:NAME; repeatable. Default: all six."
        ),
    ] = None,
    nodes: Annotated[
        list[int] | None,
        Option(
            min=3,
            max=1_000_000,
            help="A graph size; repeatable. Default: 17 to 2,049, and 100,000 for sparse and "
            "low_rank.",
        ),
    ] = None,
    graphs: Annotated[int, Option(min=1, help="How many to take at once, under vmap.")] = 1,
    precision: Annotated[
        str, Option(help="Of our matrix products: float32, tensorfloat32 or bfloat16.")
    ] = "float32",
    repeats: Repeats = 15,
    json: Json = None,
    plot: Annotated[
        Path | None, Option(help="Draw time against nodes, and error against h, in this PNG file.")
    ] = None,
) -> None:
    """Time each acyclicity constraint with its gradient, beside PyTorch if it is installed."""
    from idag_bench.speed.dag import run_benchmark

    run_benchmark(constraint or (), nodes or (), graphs, repeats, precision, json, plot)


@bench.command("step")
def bench_step(
    case: Annotated[
        list[str] | None,
        Option(help="mlp, convnet, resnet18, scale (default), baselines, resnet50; repeatable."),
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
        Path | None, Option(help="A folder domain/class/image. Default: generated JPEGs.")
    ] = None,
    batches: Annotated[int, Option(min=1, help="Batches to time.")] = 40,
    json: Json = None,
) -> None:
    """Time the augmented image stream and, if PyTorch is installed, a DataLoader."""
    from idag_bench.speed.input import run_benchmark

    run_benchmark(data, batches, json)


@bench.command("features")
def bench_features(
    backbone: Annotated[
        list[str] | None, Option(help="A published backbone; repeatable. Default: all.")
    ] = None,
    repeats: Repeats = 5,
    json: Json = None,
) -> None:
    """Time frozen features and, if PyTorch is installed, the same networks there."""
    from idag_bench.speed.features import run_benchmark

    run_benchmark(backbone or [], repeats, json)


@bench.command("commands")
def bench_commands(
    rows: Annotated[int, Option(min=10, max=10**7, help="Rows to predict.")] = 300_000,
    repeats: Repeats = 3,
    json: Json = None,
) -> None:
    """Time whole commands on generated tables: --help, train and predict."""
    from idag_bench.speed.commands import run_benchmark

    run_benchmark(rows, repeats, json)


@bench.command("pod")
def bench_pod(
    devices: Annotated[
        list[int] | None,
        Option(min=2, max=256, help="Devices to simulate; repeatable. Default: 8, 16 and 64."),
    ] = None,
    backbone: Annotated[str, Option(help="A published backbone, or convnet.")] = "resnet50",
    batch: Annotated[int, Option(min=1, max=1024, help="Examples per domain and device.")] = 4,
    shard_state: Annotated[bool, Option(help="Shard parameters and optimiser state.")] = False,
    json: Json = None,
) -> None:
    """Compile an iDAG step for many simulated devices, and estimate its time on real ones."""
    from idag_bench.speed.pod import run_benchmark

    run_benchmark(devices or [8, 16, 64], backbone, batch, shard_state, json)
