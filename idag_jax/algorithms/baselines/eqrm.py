"""Empirical quantile risk minimisation (Eastwood and others, 2022)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, Scalar

from idag_jax.algorithms.baselines._annealing import Annealed, phase
from idag_jax.algorithms.baselines._distances import variance
from idag_jax.core.contract import Batch, State
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Outcome

_HALVINGS = 24


@dataclass(frozen=True, kw_only=True)
class EqrmConfig(Annealed):
    quantile: float = 0.75
    """The quantile of the domains' risks to minimise."""
    late_rate: float = 0.02
    """The factor on the learning rate from `anneal_steps` on. Until then the method is ERM."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1e-6 <= self.quantile <= 1 - 1e-6:
            raise ValueError("quantile must be from 0.000001 to 0.999999.")


def _quantile(risks: Array, present: Array, level: Scalar) -> Scalar:
    """Inverts the distribution of a Gaussian kernel density with Silverman's bandwidth."""
    count = jnp.maximum(present.sum(), 1).astype(risks.dtype)
    width = 1.06 * jnp.sqrt(variance(risks, present) + 1e-12) * count**-0.2
    mean = masked_mean(risks, present)
    centres = jnp.where(present, (risks - mean) / width, 0)
    fixed = jax.lax.stop_gradient(centres)

    def halve(_: int, bounds: Array) -> Array:
        is_low = masked_mean(norm.cdf(bounds.mean() - fixed), present) < level
        return jnp.where(jnp.stack([is_low, ~is_low]), bounds.mean(), bounds)

    bounds = jnp.stack([fixed.min() - 6, fixed.max() + 6])
    root = jax.lax.stop_gradient(jax.lax.fori_loop(0, _HALVINGS, halve, bounds).mean())
    # By the implicit function theorem, the root follows each centre by that one's share of the
    # density there.
    shares = jax.nn.softmax(norm.logpdf(root - fixed), where=present)
    return mean + width * (root + (shares * (centres - fixed)).sum())


class Eqrm(Method):
    """Minimises a quantile of the domains' risks, in place of their mean."""

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        head, mask, (is_on, restart) = self.head(state), batch["mask"], phase(state)
        losses = self.task.loss(head(features), batch["y"])
        risk = _quantile(masked_mean(losses, mask, axis=0), mask.any(0), state.hyper["quantile"])
        excess = state.hyper["supervised_weight"] * (risk - masked_mean(losses, mask))
        rate = jnp.where(is_on, state.hyper["late_rate"], 1)
        return Outcome(head, is_on * excess, state.extra, {"quantile": risk}, restart, rate=rate)


SPEC = Eqrm.spec(
    "eqrm",
    EqrmConfig,
    search={
        "quantile": "uniform(0.5, 0.99)",
        "anneal_steps": "log10(2.5, 3.5)",
        "late_rate": "log10(-2.7, -0.7)",
    },
)
