"""SWAD (Cha and others, 2021): the mean of every step's parameters over the loss's valley.

The valley holds the first stretch between validations whose loss the next few do not beat, and, as
in the authors' code, up to two stretches before it if the loss was already low.
It ends when the loss has stayed too high for long. Two running means suffice: of the steps known
to be inside, and of those that are inside if the loss comes down again.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from idag_jax.core.config import check_fields
from idag_jax.core.contract import State
from idag_jax.training import hosts


@dataclass(frozen=True, kw_only=True)
class SwadConfig:
    """Holds the settings of SWAD, which averages the parameters while the validation loss is low.

    Pass it as `fit(swad=...)`. The defaults are the paper's.

    Attributes:
        start_patience: Averaging starts at the first validation that has the lowest loss of this
            many in a row. The mean of those losses is the reference.
        end_patience: Averaging ends before this many losses in a row that are too high.
        tolerance: A loss is too high above `(1 + tolerance) · reference`.
        look_back: Up to this many earlier stretches between validations join the average, if no
            loss from their start on was too high. Each costs two copies of the parameters.
    """

    start_patience: int = 3
    end_patience: int = 6
    tolerance: float = 0.3
    look_back: int = 2

    def __post_init__(self) -> None:
        check_fields(self, ("start_patience", "end_patience"))


class Mean(NamedTuple):
    """Holds the mean of the parameters over consecutive steps, and the number of steps."""

    params: Any
    steps: Scalar


class Stretches(NamedTuple):
    """Holds the means of some stretches, newest first, and the losses at their ends and start."""

    means: tuple[Mean, ...]
    losses: Array

    def after(self, mean: Mean, loss: float) -> "Stretches":
        return Stretches((mean, *self.means[:-1]), jnp.roll(self.losses, 1).at[0].set(loss))


class Earlier(NamedTuple):
    """Holds the latest stretches, and those just before the valley's present start."""

    latest: Stretches
    before_start: Stretches


class Averages(NamedTuple):
    """Holds SWAD's part of the state."""

    inside: Mean
    pending: Mean
    first_step: Scalar
    first_loss: Scalar
    opening_losses: Scalar
    opening_total: Scalar
    high_losses: Scalar
    earlier: Earlier | None = None


def init_averages(params: Any, look_back: int = 0) -> Averages:
    whole, number = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)
    empty = Mean(jax.tree.map(jnp.zeros_like, params), whole)
    stretches = Stretches((empty,) * look_back, jnp.full(look_back + 1, jnp.inf, jnp.float32))
    earlier = Earlier(stretches, stretches) if look_back else None
    return Averages(empty, empty, whole, number, whole, number, whole, earlier)


@jax.jit
def merged(mean: Mean, other: Mean) -> Mean:
    steps = mean.steps + other.steps

    def blend(old: Any, new: Any) -> Any:
        share = other.steps.astype(old.dtype) / jnp.maximum(steps, 1).astype(old.dtype)
        return jnp.where(mean.steps == 0, new, old + share * (new - old))

    return Mean(jax.tree.map(blend, mean.params, other.params), steps)


def accumulate(averages: Averages, params: Any) -> Averages:
    """Adds the parameters to the pending mean. Call it after every step."""
    return averages._replace(
        pending=merged(averages.pending, Mean(params, jnp.ones((), jnp.int32)))
    )


def observe(averages: Averages, loss: float, step: int, config: SwadConfig) -> Averages:
    """Updates the valley with a validation loss. The valley cannot start at a NaN."""
    after = _observed(averages, loss, step, config)
    if averages.earlier is None or averages.opening_losses >= config.start_patience:
        return after
    latest, before = averages.earlier
    before = latest if after.opening_losses == 1 and not math.isnan(loss) else before
    after = after._replace(earlier=Earlier(latest.after(averages.pending, loss), before))
    if after.opening_losses == config.start_patience:
        is_low = (
            before.losses <= (1 + config.tolerance) * after.opening_total / after.opening_losses
        )
        for index, mean in enumerate(before.means):
            if is_low[: index + 2].all():
                inside, first = merged(after.inside, mean), after.first_step - mean.steps
                after = after._replace(inside=inside, first_step=first)
    return after


def _observed(averages: Averages, loss: float, step: int, config: SwadConfig) -> Averages:
    if loss < 0:
        raise ValueError(f"SWAD needs `validate` to give minus a loss, but it gave {-loss}.")
    seen, high = int(averages.opening_losses), int(averages.high_losses)
    emptied = averages._replace(pending=averages.pending._replace(steps=jnp.zeros((), jnp.int32)))
    opening = seen < config.start_patience
    if high >= config.end_patience or (math.isnan(loss) and not seen):
        return emptied
    if opening and (not seen or loss < averages.first_loss):
        first = step - averages.pending.steps + 1
        number = jnp.float32(loss)
        return Averages(
            averages.pending, emptied.pending, first, number, jnp.int32(1), number, jnp.int32(0)
        )
    if math.isnan(loss) or not (
        opening or loss <= (1 + config.tolerance) * averages.opening_total / seen
    ):
        return averages._replace(high_losses=averages.high_losses + 1)
    return emptied._replace(
        inside=merged(averages.inside, averages.pending),
        opening_losses=averages.opening_losses + opening,
        opening_total=averages.opening_total + opening * loss,
        high_losses=jnp.int32(0),
    )


def chosen(averages: Averages, state: State) -> tuple[Any, range]:
    """Returns the averaged parameters so far, and the steps that they cover.

    Steps since the last validation count only if that validation's loss was not too high.
    """
    averages = hosts.local(averages)
    mean = averages.inside if averages.high_losses else merged(averages.inside, averages.pending)
    step = int(state.step)
    if not mean.steps:
        return hosts.local(state.params), range(step, step + 1)
    first = int(averages.first_step) if averages.inside.steps else step - int(mean.steps) + 1
    return mean.params, range(first, first + int(mean.steps))
