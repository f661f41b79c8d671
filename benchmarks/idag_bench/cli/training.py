"""`idag demo`, `idag train`, `idag sweep`, `idag views` and `idag reproduce`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from idag_bench import api
from idag_bench.cli import finished_runs, flags
from idag_bench.output.console import say
from idag_bench.settings.registry import ALGORITHMS

_ALGORITHMS = f"{', '.join(ALGORITHMS)}, or your own as FILE.py:NAME"


def demo(
    out: Annotated[Path, Option(help="Folder for the runs and the picture.")] = Path("idag-demo"),
    steps: Annotated[int | None, Option(help="Steps for each method.")] = None,
) -> None:
    """Train ERM, iDAG and RICE on a few coloured digits. Needs no network."""
    from idag_bench.studies.reproduce.demo import run_demo

    run_demo(out, steps)


@flags.with_run_options
def train(
    context: typer.Context,
    out: Annotated[Path, Option(help="The run folder. The same command again resumes it.")],
    data: flags.Data = None,
    algorithm: Annotated[
        str | None, Option(help=f"{_ALGORITHMS}. For a table or --frozen, the first by default.")
    ] = None,
    test_domain: flags.TestDomain = None,
    *,
    distributed: flags.Distributed = False,
    coordinator: flags.Coordinator = None,
    process: flags.Process = None,
    **options: Any,
) -> None:
    """Train one model. --set overrides the flags, and they override --config."""
    from idag_bench.cli.distributed import join

    join(distributed, coordinator, process)
    given = flags.given(context.params, "set_", "distributed", "coordinator", "process")
    result = api.train(set=options["set_"] or [], **given)
    from idag_bench.output.summaries import show_result

    show_result(result)


@flags.with_run_options
def sweep(
    context: typer.Context,
    out: Annotated[Path, Option(help="The sweep's folder. The same command again resumes it.")],
    data: flags.Data = None,
    algorithm: Annotated[list[str] | None, Option(help=f"{_ALGORITHMS}; repeatable.")] = None,
    draws: flags.Draws = None,
    seeds: flags.Seeds = None,
    selection: flags.Selection = None,
    diwa: Annotated[
        list[str] | None,
        Option(help="Add a row that averages the draws' weights: uniform or greedy; repeatable."),
    ] = None,
    shard: flags.Shard = "0/1",
    batching: Annotated[
        str, Option(help="Many trials in one program: on, off, or auto for whichever is faster.")
    ] = "auto",
    keep_weights: flags.KeepWeights = None,
    devices_per_trial: flags.DevicesPerTrial = 1,
    test_domain: flags.TestDomains = None,
    **options: Any,
) -> None:
    """Search each method's settings over seeds and held-out domains, and print the table."""
    api.sweep(set=options["set_"] or [], **flags.given(context.params, "set_"))
    finished_runs.report(out)


def views(
    context: typer.Context,
    data: flags.Data,
    out: Annotated[Path, Option(help="The folder of views. The same command again resumes it.")],
    test_domain: flags.TestDomain = None,
    train_domain: flags.TrainDomain = None,
    size: Annotated[
        str | None, Option(help="small, the default on a CPU, or paper, the default elsewhere.")
    ] = None,
    steps: Annotated[int | None, Option(help="For each pair of domains.")] = None,
    one_generator: Annotated[
        bool, Option("--one-generator", help="One model for all the domains, not one a pair.")
    ] = False,
    seed: flags.Seed = None,
    checkpoint_every: flags.CheckpointEvery = None,
    data_dir: flags.DataDir = None,
    skip_unreadable: flags.SkipUnreadable = False,
    label: flags.Label = None,
    domain: flags.Domain = None,
    set_: flags.Set = None,
    distributed: flags.Distributed = False,
    coordinator: flags.Coordinator = None,
    process: flags.Process = None,
) -> None:
    """Learn RICE's views: a CycleGAN for each pair of training domains."""
    from idag_bench.cli.distributed import join

    join(distributed, coordinator, process)
    from idag_bench.output.destinations import VIEWS, check_folder
    from idag_bench.runs.sources import data_folders
    from idag_bench.runs.views.learning import learn_views, views_config
    from idag_bench.settings.config import data_options
    from idag_bench.settings.parsing import read_assignments
    from idag_data.sources.loading import read_source
    from idag_jax.training import hosts

    def given(*names: str) -> dict[str, object]:
        return flags.given({name: context.params[name] for name in names})

    settings = given("size", "steps", "seed", "checkpoint_every")
    settings |= {"cyclegan.one_generator": True} if one_generator else {}
    settings |= hosts.run_on_all(lambda: read_assignments(set_ or []))
    config = hosts.run_on_all(lambda: views_config(settings))
    reading = given("data_dir", "skip_unreadable", "label", "domain") | {"seed": config.seed}
    say("Reading the data")
    dataset = hosts.run_on_all(lambda: read_source(data or "", data_options(reading)))
    check_folder(out, "views", VIEWS, data=data_folders(data, dataset))
    sheet = learn_views(settings, dataset, test_domain, train_domain or [], out)
    print(f"The views are in {out}. Look at {sheet} before training on them.")


def reproduce(
    name: Annotated[
        str,
        Argument(
            help="synthetic, triangle, colored-mnist, palette-mnist, pacs, vlcs, office-home, "
            "domain-net, single-domain, learned-views, idag-ablation, planted, tables, "
            "shortcuts, colored-mnist-oracle, leaderboard, or a copy of a preset's TOML file."
        ),
    ],
    out: Annotated[Path, Option(help="Its folder. The same command again resumes it.")],
    scale: Annotated[
        str,
        Option(help="cpu fits 2 cores; paper is as published; laptop, for pacs, takes hours."),
    ] = "cpu",
    data: flags.Data = None,
    data_dir: flags.DataDir = None,
    backbone: flags.Backbone = None,
    steps: flags.Steps = None,
    draws: flags.Draws = None,
    seeds: flags.Seeds = None,
    test_domain: flags.TestDomains = None,
    method: Annotated[list[str] | None, Option(help="Run only this row; repeatable.")] = None,
    shard: flags.Shard = "0/1",
    keep_weights: flags.KeepWeights = None,
    devices_per_trial: flags.DevicesPerTrial = 1,
    set_: flags.Set = None,
) -> None:
    """Run one of the papers' experiments, and print its table beside the published one."""
    from idag_bench.studies.reproduce import preset
    from idag_bench.studies.sweeps.study import read_shard

    settings = {"data": data, "data_dir": data_dir, "backbone": backbone, "steps": steps}
    sweep = flags.given({"draws": draws, "seeds": seeds, "test_domains": test_domain})
    running = read_shard(shard), keep_weights, devices_per_trial
    changes = preset.Overrides(flags.given(settings), sweep, set_ or [], method or [], *running)
    preset.reproduce(name, scale, changes, out)
