"""The progress of a method that is solved, and so has stages in place of steps."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from idag_bench.output.console import console, printable, say
from idag_jax.solvers.watching import watched

_SECONDS_BETWEEN_LINES = 5.0


@contextlib.contextmanager
def solving(
    name: str, lines: int = 1, check: Callable[[], None] = lambda: None, parts: int = 0
) -> Iterator[Callable[[int, str], None]]:
    """Shows the solver's stage: in place on a terminal, and otherwise in a line now and then.

    It yields a function that takes how many of the `parts` are done. `check` is called often, and
    may raise. Without `lines`, a short solve prints nothing.
    """
    output, alone = console(stderr=True), threading.current_thread() is threading.main_thread()
    bar = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=output,
        disable=not (output.is_terminal and alone),
        transient=True,
        refresh_per_second=4,
    )
    title = printable(f"{name} 0/{parts}" if parts else name)
    task, began = bar.add_task(title, total=None), time.monotonic()
    due = began if lines else began + _SECONDS_BETWEEN_LINES

    def show(stage: str) -> None:
        nonlocal due
        check()
        bar.update(task, description=f"{title}  {stage}")
        if bar.disable and (now := time.monotonic()) >= due:
            say(f"{title}  {stage}  {now - began:.0f} s")
            due = now + _SECONDS_BETWEEN_LINES

    def advance(done: int, _: str) -> None:
        nonlocal title
        if parts:
            title = printable(f"{name} {done}/{parts}")
            bar.update(task, description=title)
            if bar.disable:
                say(title)

    with contextlib.nullcontext() if bar.disable else bar, watched(show):
        yield advance
