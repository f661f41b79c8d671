"""Progress bars."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich import progress

from idag_bench.output.console import console, printable, say


def make_bar(*columns: progress.ProgressColumn, transient: bool) -> progress.Progress:
    """Returns a bar on stderr, which is disabled unless this is the main thread at a terminal."""
    output = console(stderr=True)
    return progress.Progress(
        *columns,
        console=output,
        disable=not output.is_terminal or threading.current_thread() is not threading.main_thread(),
        transient=transient,
        refresh_per_second=4,
        speed_estimate_period=600,
    )


@contextlib.contextmanager
def counting(
    name: str, total: int, start: int = 0, lines: int = 10
) -> Iterator[Callable[[int, str], None]]:
    """Shows a bar, and yields a function that takes the count so far and text to show beside it.

    Where no bar can be shown, as in a log file or a second thread, it prints this many `lines`.
    """
    bar = make_bar(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[figures]}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        transient=not lines,
    )
    bar.disable |= not total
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
