"""Progress bars."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from idag_bench.output.console import console, printable, say


@contextlib.contextmanager
def counting(
    name: str, total: int, start: int = 0, lines: int = 10
) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes the count so far and figures to show beside it.

    A log file, or one of several threads, gets so many `lines` in place of a bar.
    """
    output, alone = console(stderr=True), threading.current_thread() is threading.main_thread()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[figures]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=output,
        disable=not (output.is_terminal and total and alone),
        transient=not lines,
        refresh_per_second=4,
        speed_estimate_period=600,
    )
    task = bar.add_task(printable(name), total=total, completed=start, figures="compiling")
    if bar.disable and total and lines:
        say(f"{name} {start}/{total}  compiling")

    def advance(count: int, figures: str) -> None:
        before = bar.tasks[0].completed
        bar.update(task, completed=count, figures=figures)
        if bar.disable and count * lines // total > before * lines // total:
            left = bar.tasks[0].time_remaining
            parts = (f"{name} {count}/{total}", figures, f"{left:.0f} s left" if left else "")
            say("  ".join(filter(None, parts)))

    with contextlib.nullcontext() if bar.disable else bar:
        yield advance
