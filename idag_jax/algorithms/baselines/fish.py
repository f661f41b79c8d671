"""Fish, which matches the domains' gradients to first order (Shi and others, 2022)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, Metrics, State
from idag_jax.core.descent import Descent, domains_of, pooled
from idag_jax.core.method import Method

_MOST_UNROLLED = 8  # On a CPU, a convolution's gradient is far slower inside a loop.


@dataclass(frozen=True, kw_only=True)
class FishConfig(ErmConfig):
    meta_rate: float = 0.5
    """ε, the share of the inner steps' move that is kept."""


def _with_counters(opt_state: Any, of: Any) -> Any:
    """Copies the step counters from `of`, so that a schedule counts outer steps. Not Adam's."""

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    def chosen(new: Any, old: Any) -> Any:
        return new if is_adam(new) or not jnp.issubdtype(new.dtype, jnp.integer) else old

    return jax.tree.map(chosen, opt_state, of, is_leaf=is_adam)


class Fish(Method):
    """Takes an optimiser step on each domain in a random order, to θ̃; then ``θ += ε(θ̃ − θ)``."""

    def take_step(self, state: State, batch: Batch, descent: Descent) -> tuple[State, Metrics]:
        def inner(now: State, domain: Array) -> tuple[State, Metrics]:
            now = now.replace(opt_state=_with_counters(now.opt_state, state.opt_state))
            return Method.take_step(self, now, domains_of(batch, domain[None]), descent)

        order = jax.random.permutation(self.step_key(state), batch["mask"].shape[1])
        after, metrics = jax.lax.scan(inner, state, order, unroll=len(order) <= _MOST_UNROLLED)
        move = optax.tree.sub(after.params, state.params)
        params = optax.tree.add_scale(state.params, state.hyper["meta_rate"], move)
        return after.replace(params=params), pooled(metrics, domains_of(batch, order))


SPEC = Fish.spec("fish", FishConfig, search={"meta_rate": [0.05, 0.1, 0.5]})
