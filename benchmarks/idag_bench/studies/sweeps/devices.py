"""Runs a sweep's trials side by side, in one thread for each group of devices."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from idag_data import InputError
from idag_jax.training import signals
from idag_jax.training.sharding import only_on

Group = Sequence[Any]


def device_groups(size: int) -> list[Group]:
    devices = jax.local_devices()
    if size < 1 or len(devices) % size:
        raise InputError(f"--devices-per-trial must divide the {len(devices)} devices here.")
    return [devices[start : start + size] for start in range(0, len(devices), size)]


def side_by_side(groups: Sequence[Group], work: Callable[[int], None]) -> None:
    """Calls `work` with each group's number. After a signal or an error, all save and stop."""
    if len(groups) == 1:
        with only_on(groups[0]):
            return work(0)
    stops: list[int] = []
    errors: list[BaseException] = []

    def run(index: int) -> None:
        signals.relayed.set(stops)
        try:
            with only_on(groups[index]):
                work(index)
        except BaseException as error:
            errors.append(error)
            stops.append(0)

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(len(groups))]
    with signals.deferred_stops(True) as received:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(0.1)
                stops.extend([] if stops else received)
    if errors:
        raise errors[0]
