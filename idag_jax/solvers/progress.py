"""Lets a caller follow a long solve, and end it early by raising an exception."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_watcher = contextvars.ContextVar[Callable[[str], None]]("watcher")
_stage = contextvars.ContextVar[tuple[str, ...]]("stage", default=())


@contextlib.contextmanager
def watched(watcher: Callable[[str], None]) -> Iterator[None]:
    """Makes solvers in this thread call `watcher` often, with the name of their current stage."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def tick() -> None:
    """Calls the watcher, if there is one. A solver ticks at each iteration."""
    if (watcher := _watcher.get(None)) and (names := _stage.get()):
        watcher(": ".join(names))


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Names a stage of the work. Nested stages are joined with colons."""
    token = _stage.set((*_stage.get(), name))
    try:
        tick()
        yield
    finally:
        _stage.reset(token)
