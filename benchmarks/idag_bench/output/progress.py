"""Progress: a bar for steps, and a spinner for a solver's stages."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from rich import progress

from idag_bench.output.console import console, printable, say
from idag_jax.solvers.progress import watched

_SECONDS_BETWEEN_LINES = 5.0


def _make_bar(*columns: progress.ProgressColumn, transient: bool) -> progress.Progress:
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
def progress_bar(
    name: str, total: int, start: int = 0, lines: int = 10
) -> Iterator[Callable[[int, str], None]]:
    """Shows a bar, and yields a function that takes the count so far and text to show beside it.

    Where no bar can be shown, as in a log file or a second thread, it prints this many `lines`.
    """
    bar = _make_bar(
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


@contextlib.contextmanager
def solving(
    name: str, lines: int = 1, check: Callable[[], None] = lambda: None, parts: int = 0
) -> Iterator[Callable[[int, str], None]]:
    """Shows the solver's stage: in place at a terminal, and otherwise as a line every few seconds.

    Yields a function that takes how many of the `parts` are done. `check` is called often, and may
    raise to stop the solver. With `lines=0`, a short solve prints nothing.
    """
    text = progress.TextColumn("{task.description}", markup=False)
    bar = _make_bar(progress.SpinnerColumn(), text, progress.TimeElapsedColumn(), transient=True)
    title = printable(f"{name} 0/{parts}" if parts else name)
    task, started = bar.add_task(title, total=None), time.monotonic()
    next_line = started if lines else started + _SECONDS_BETWEEN_LINES

    def show(stage: str) -> None:
        nonlocal next_line
        check()
        bar.update(task, description=f"{title}  {stage}")
        if bar.disable and (now := time.monotonic()) >= next_line:
            say(f"{title}  {stage}  {now - started:.0f} s")
            next_line = now + _SECONDS_BETWEEN_LINES

    def advance(done: int, _: str) -> None:
        nonlocal title
        if parts:
            title = printable(f"{name} {done}/{parts}")
            bar.update(task, description=title)
            if bar.disable:
                say(title)

    with contextlib.nullcontext() if bar.disable else bar, watched(show):
        yield advance
