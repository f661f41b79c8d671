"""Holds Ctrl-C and SIGTERM back until the work is saved."""

import contextlib
import contextvars
import signal
import threading
from collections.abc import Iterator
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM)

relayed = contextvars.ContextVar[list[int]]("relayed")
"""In a thread that the main one passes its signals to, the list that they arrive in."""

_deferred = contextvars.ContextVar[tuple[dict[Any, Any], list[int]]]("deferred")
"""The handlers that are set aside, and the signals that wait for them."""


@contextlib.contextmanager
def deferred_stops(enabled: bool) -> Iterator[list[int]]:
    """Yields the signals received, and delivers them on leaving. A second Ctrl-C does not wait."""
    received: list[int] = []
    if not enabled or threading.current_thread() is not threading.main_thread():
        yield relayed.get(received)
        return

    def note(number: int, _: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    heeded = [each for each in _STOPS if signal.getsignal(each) is not signal.SIG_IGN]
    before = {each: signal.signal(each, note) for each in heeded}
    token = _deferred.set((before, received))
    try:
        yield received
    finally:
        _deferred.reset(token)
        for each, handler in before.items():
            signal.signal(each, handler or signal.SIG_DFL)
    if received:
        signal.raise_signal(received[0])


@contextlib.contextmanager
def prompt_stops() -> Iterator[None]:
    """Lets signals through at once, for long work within `deferred_stops` that cannot be saved."""
    before, received = _deferred.get(({}, []))
    noting = {each: signal.signal(each, own or signal.SIG_DFL) for each, own in before.items()}
    try:
        if received:
            signal.raise_signal(received.pop(0))
        yield
    finally:
        for each, handler in noting.items():
            signal.signal(each, handler)


def stop_if_relayed() -> None:
    """Ends a thread's work at a point where nothing is lost, if the main one was told to stop."""
    if relayed.get([]):
        raise KeyboardInterrupt
