"""The progress of a solver, which has stages in place of steps."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress

from idag_bench.output.console import printable, say
from idag_bench.output.progress import make_bar
from idag_jax.solvers.watching import watched

_SECONDS_BETWEEN_LINES = 5.0


@contextlib.contextmanager
def solving(
    name: str, lines: int = 1, check: Callable[[], None] = lambda: None, parts: int = 0
) -> Iterator[Callable[[int, str], None]]:
    """Shows the solver's stage: in place at a terminal, and otherwise as a line every few seconds.

    Yields a function that takes how many of the `parts` are done. `check` is called often, and may
    raise to stop the solver. With `lines=0`, a short solve prints nothing.
    """
    text = progress.TextColumn("{task.description}", markup=False)
    bar = make_bar(progress.SpinnerColumn(), text, progress.TimeElapsedColumn(), transient=True)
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
