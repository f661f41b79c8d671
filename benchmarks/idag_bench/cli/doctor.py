"""`idag doctor`: lists what is installed, and checks the devices' arithmetic."""

import typer

from idag_bench.cli import flags
from idag_bench.cli.process import has_nvidia_gpu
from idag_bench.output.console import say, show_table


def doctor(
    distributed: flags.Distributed = False,
    coordinator: flags.Coordinator = None,
    process: flags.Process = None,
) -> None:
    """List the devices, versions and caches, and check that the devices give the CPU's numbers."""
    from idag_bench.cli.distributed import join

    join(distributed, coordinator, process)
    from idag_bench.speed import device_checks, machine
    from idag_jax.training import hosts

    machine.check_jax_starts()
    show_table(["found", ""], machine.describe_machine(), text_columns=2)
    hosts.run_on_all(lambda: machine.check_accelerator_in_use(has_nvidia_gpu()))
    rows, failed = [], []
    for name, (check, limit) in device_checks.CHECKS.items():
        say(f"Checking {name}")
        error = device_checks.max_over_processes(check())
        if not error <= limit:  # Also for NaN.
            failed.append(name)
        rows.append([name, "DIFFERS" if name in failed else "ok", f"{error:.1e}", f"{limit:.0e}"])
    print()
    show_table(["check", "", "relative error", "limit"], rows, text_columns=2)
    if failed:
        say(f"Error: do not trust results from these devices. This differs: {'; '.join(failed)}.")
        raise typer.Exit(1)
