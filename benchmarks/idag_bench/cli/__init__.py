"""The `idag` command."""

import gc
import io
import signal
import sys
from typing import Any

import typer

from idag_bench.cli import discovery, doctor, explain, export, finished_runs, fit, process, training
from idag_bench.cli.bench import bench
from idag_bench.output.console import printable_output, say
from idag_bench.settings.allocator import reuse_memory

app = typer.Typer(
    help="Train models that work on domains they never saw, with iDAG and RICE.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(training.demo, fit.fit, training.train, finished_runs.predict, finished_runs.evaluate),
    *(explain.explain, export.export, training.sweep, finished_runs.report, training.views),
    *(discovery.discover, training.reproduce, doctor.doctor),
):
    app.command()(command)
app.add_typer(bench, name="bench")


def _user_errors() -> tuple[type[Exception], ...]:
    """Returns the types of error that print as one sentence. It imports no JAX to do so."""
    from idag_data import InputError

    if "idag_jax" not in sys.modules:
        return InputError, OSError
    from idag_jax.backbones.weights import WeightsError
    from idag_jax.training.checkpoint import CheckpointError
    from idag_jax.training.hosts import HostsDifferError

    return InputError, WeightsError, CheckpointError, HostsDifferError, OSError


def _stop(number: int, _: Any) -> None:
    """Exits on a signal. Training defers the signal until it has saved a checkpoint."""
    say(f"Stopped by {signal.Signals(number).name}. Run the same command again to resume.")
    sys.exit(128 + number)


def main() -> None:
    """Runs the command. A user's mistake exits with a sentence, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A narrow code page must not lose a result.
        sys.stdout.reconfigure(errors="backslashreplace")
    stops = [s for s in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(s) != signal.SIG_IGN]
    before = {number: signal.signal(number, _stop) for number in stops}
    try:
        if "jax" not in sys.modules and sys.argv[1:] and "--help" not in sys.argv:
            gc.set_threshold(100_000)  # Imports and tracing make many objects, and little garbage.
            reuse_memory()
            process.enable_compile_cache()
            process.add_cpu_platform(sys.argv[1])
        with printable_output():
            app(prog_name="idag")
    except Exception as error:
        if not isinstance(error, _user_errors()):
            raise
        say(f"Error: {error}")
        sys.exit(1)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
