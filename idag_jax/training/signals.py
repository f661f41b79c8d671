"""Defers Ctrl-C and SIGTERM until the work is saved."""

import contextlib
import contextvars
import signal
import threading
from collections.abc import Iterator
from typing import Any

relayed = contextvars.ContextVar[list[int]]("relayed")
"""In a worker thread, the list to which the main thread adds the signals that it receives."""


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
    previous = {number: signal.signal(number, record) for number in stops}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if received:
        signal.raise_signal(received[0])


def stop_if_interrupted() -> None:
    """Raises `KeyboardInterrupt` in a worker thread if the main thread has received a signal.

    Call it where stopping loses no work.
    """
    if relayed.get([]):
        raise KeyboardInterrupt
