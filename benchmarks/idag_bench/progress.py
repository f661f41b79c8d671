"""The progress bar of a training run."""

import contextlib
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from idag_bench.console import console, say


@contextlib.contextmanager
def training_progress(name: str, start: int, steps: int) -> Iterator[Callable[[dict], None]]:
    """Yields the function to call with each record. A log file gets ten lines in place of a bar."""
    output = console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[figures]}"),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=output,
        disable=not output.is_terminal,
        refresh_per_second=4,
    )
    task = bar.add_task(name, total=steps, completed=start, figures="compiling")

    def advance(record: dict) -> None:
        step, before = record["step"], bar.tasks[0].completed
        figures = "  ".join(f"{key} {record[key]:.3g}" for key in ("loss", "h") if key in record)
        bar.update(task, completed=step, figures=figures)
        if bar.disable and step * 10 // steps > before * 10 // steps:
            left = bar.tasks[0].time_remaining
            say(f"{name} step {step}/{steps}  {figures}" + (f"  {left:.0f} s left" if left else ""))

    with contextlib.nullcontext() if bar.disable else bar:
        yield advance
