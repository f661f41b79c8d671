"""Whether trials train faster in one program or one after another, measured on the device."""

import time

import jax

from idag_bench.settings.config import RunConfig
from idag_bench.settings.registry import PRETRAINED
from idag_jax import Algorithm
from idag_jax.core.contract import Batch
from idag_jax.training.pixels import unpacked
from idag_jax.training.sharding import Layout
from idag_jax.training.stepper import Stepper, copied, stack

MOST_TOGETHER = 32
_MOST_BYTES_TOGETHER = 2**31


def is_small(config: RunConfig) -> bool:
    """Whether trials may gain from sharing a program. Of a plug-in, only timing can tell."""
    return config.frozen or config.backbone not in ("convnet", *PRETRAINED)


def faster_together(algorithm: Algorithm, batch: Batch, count: int) -> bool:
    """Both programs stay compiled, so the one that wins costs nothing more."""
    layout = Layout()
    state = layout.replicate(algorithm.init(jax.random.key(0), unpacked(batch)))
    if count * sum(leaf.nbytes for leaf in jax.tree.leaves(state)) > _MOST_BYTES_TOGETHER:
        return False

    def seconds_a_trial(trials: int) -> float:
        states = copied(stack([state] * trials))
        stepper, times = Stepper(algorithm, layout, states, batch), []
        for _ in range(3):
            start = time.perf_counter()
            states, _ = jax.block_until_ready(stepper(states, [batch] * stepper.most_steps))
            times.append(time.perf_counter() - start)
        return min(times) / trials

    return seconds_a_trial(count) < seconds_a_trial(1)
