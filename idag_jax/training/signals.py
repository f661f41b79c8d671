"""Defers Ctrl-C and SIGTERM until the work is saved."""

import contextlib
import contextvars
import signal
import threading
from collections.abc import Iterator
from typing import Any

relayed = contextvars.ContextVar[list[int]]("relayed")
"""In a worker thread, the list to which the main thread adds the signals that it receives."""

_deferred = contextvars.ContextVar[tuple[dict[Any, Any], list[int]]]("deferred")
"""The original signal handlers, and the signals that are waiting for them."""


@contextlib.contextmanager
def _handled_by(handlers: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    """Installs a handler for each signal, and yields the previous ones, which it then restores."""
    previous = {number: signal.signal(number, new) for number, new in handlers.items()}
    previous = {number: old or signal.SIG_DFL for number, old in previous.items()}
    try:
        yield previous
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """Yields a list of the signals received, and delivers the first when the block ends.

    A second Ctrl-C is not deferred.
    """
    received: list[int] = []
    if not enabled or threading.current_thread() is not threading.main_thread():
        yield relayed.get(received)
        return

    def record(number: int, _: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    stops = [s for s in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(s) != signal.SIG_IGN]
    with _handled_by(dict.fromkeys(stops, record)) as original:
        token = _deferred.set((original, received))
        try:
            yield received
        finally:
            _deferred.reset(token)
    if received:
        signal.raise_signal(received[0])


@contextlib.contextmanager
def prompt_stops() -> Iterator[None]:
    """Lets signals through at once, for long work within `deferred_signals` that cannot be saved."""
    original, received = _deferred.get(({}, []))
    with _handled_by(original):
        if received:
            signal.raise_signal(received.pop(0))
        yield


def stop_if_interrupted() -> None:
    """Raises `KeyboardInterrupt` in a worker thread if the main thread has received a signal.

    Call it where stopping loses no work.
    """
    if relayed.get([]):
        raise KeyboardInterrupt
