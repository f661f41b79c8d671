"""The two ways to run trials at once: on separate devices, and in one program under `vmap`."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from idag_bench.settings.components import RunConfig
from idag_bench.settings.registry import PRETRAINED
from idag_data import InputError
from idag_jax import Algorithm
from idag_jax.core.contract import Batch
from idag_jax.training import signals
from idag_jax.training.pixels import unpack_pixels
from idag_jax.training.sharding import Layout, using_devices
from idag_jax.training.stepper import Stepper, copied, stack

_MAX_VMAPPED_TRIALS = 32
_MAX_VMAPPED_BYTES = 2**31


def max_vmapped_trials(config: RunConfig) -> int:
    """Returns how many such trials may share a program. Large networks gain nothing from it."""
    is_large = not config.frozen and config.backbone in ("convnet", *PRETRAINED)
    return 1 if is_large else _MAX_VMAPPED_TRIALS


def vmap_is_faster(algorithm: Algorithm, batch: Batch, count: int) -> bool:
    """Times `count` trials in one program against one after another.

    Both programs stay compiled, so training does not compile the winner again.
    """
    layout = Layout()
    state = layout.replicate(algorithm.init(jax.random.key(0), unpack_pixels(batch)))
    if count * sum(leaf.nbytes for leaf in jax.tree.leaves(state)) > _MAX_VMAPPED_BYTES:
        return False

    def seconds_per_trial(trials: int) -> float:
        states = copied(stack([state] * trials))
        stepper, times = Stepper(algorithm, layout, states, batch), []
        for _ in range(3):
            start = time.perf_counter()
            states, _ = jax.block_until_ready(stepper(states, [batch] * stepper.most_steps))
            times.append(time.perf_counter() - start)
        return min(times) / trials

    return seconds_per_trial(count) < seconds_per_trial(1)


def device_groups(size: int) -> list[Sequence[Any]]:
    """Splits this host's devices into groups of `size`."""
    devices = jax.local_devices()
    if size < 1 or len(devices) % size:
        raise InputError(f"--devices-per-trial must divide the {len(devices)} devices here.")
    return [devices[start : start + size] for start in range(0, len(devices), size)]


def run_on_groups(groups: Sequence[Sequence[Any]], work: Callable[[int], None]) -> None:
    """Calls `work(index)` for each group of devices, in a thread that sees only that group.

    After a signal, or an error in any thread, all of them save and stop.
    """
    if len(groups) == 1:
        with using_devices(groups[0]):
            return work(0)
    stops: list[int] = []
    errors: list[BaseException] = []

    def run(index: int) -> None:
        signals.relayed.set(stops)
        try:
            with using_devices(groups[index]):
                work(index)
        except BaseException as error:
            errors.append(error)
            stops.append(0)

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(len(groups))]
    with signals.deferred_signals(True) as received:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(0.1)
                stops.extend([] if stops else received)
    if errors:
        raise errors[0]
