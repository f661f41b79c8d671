"""`penalized`: a whole algorithm from one function."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Scalar

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, Hyper, State
from idag_jax.core.method import Method
from idag_jax.core.spec import FROZEN_BOTTLENECK, AlgorithmSpec
from idag_jax.core.step import Features, Outcome


def _reads_features(penalty: Callable[..., Scalar], hyper: dict[str, float]) -> bool:
    """Tests by tracing whether the penalty uses the features. If that fails, it assumes so."""
    features, rows = np.zeros((4, 3, 8), np.float32), (4, 3)
    batch = {"x": features, "y": np.zeros(rows, np.int32), "mask": np.ones(rows, bool)}
    try:
        jaxpr = jax.make_jaxpr(penalty)(features, features[..., :2], batch, hyper).jaxpr
    except Exception:
        return True
    return any(operand is jaxpr.invars[0] for equation in jaxpr.eqns for operand in equation.invars)


def penalized(
    name: str, penalty: Callable[[Features, Array, Batch, Hyper], Scalar], /, **hyper: float
) -> AlgorithmSpec:
    """Makes an algorithm that is ERM plus a penalty.

    Its loss is `mean(loss(outputs, y)) + penalty(features, outputs, batch, hyper)`. Frozen features
    cannot change, so there a penalty that reads them gets a bottleneck to train, as CORAL does.

    Args:
        name: What tables call it, and the prefix of its settings.
        penalty: A pure function that returns a scalar. `features` is [batch, domain, features] and
            `outputs` is [batch, domain, outputs]. `batch` has `x`, `y` and `mask`. `hyper` has the
            numbers below, by name.
        **hyper: Its numbers, with their defaults. Each is a setting, `NAME.KEY`. A sweep searches
            each positive one from a tenth of its default to ten times it; for another range,
            replace the spec's `search`.

    Returns:
        A spec. Call it like any factory, or name it on the command line as
        `--algorithm FILE.py:NAME`.

    Example:
        >>> def size(features, outputs, batch, hyper):
        ...     return hyper["weight"] * (outputs**2).mean()
        >>> small_logits = idag_jax.penalized("small-logits", size, weight=0.01)
        >>> algorithm = small_logits(idag_jax.backbones.MLP((8,)), task=idag_jax.Classification(2))
        >>> sorted(idag_jax.fit(algorithm, [batch]).history[0])
        ['loss', 'penalty', 'step', 'supervised']
    """
    if taken := hyper.keys() & {"learning_rate", "weight_decay", *ErmConfig.__dataclass_fields__}:
        raise ValueError(f"Every algorithm has a setting {min(taken)}: choose another name.")

    def check(config: ErmConfig) -> None:
        ErmConfig(supervised_weight=config.supervised_weight, bottleneck=config.bottleneck)
        for key in hyper:
            if not math.isfinite(getattr(config, key)):
                raise ValueError(f"{key} must be finite.")

    class Penalized(Method):
        def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
            value = penalty(features, self.head(state)(features), batch, state.hyper)
            if shape := getattr(value, "shape", ()):
                raise ValueError(f"The penalty of {name} must be a scalar, not of shape {shape}.")
            return Outcome(self.head(state), value, state.extra, {"penalty": value})

    config = dataclasses.make_dataclass(
        "Config",
        [(key, float, dataclasses.field(default=float(value))) for key, value in hyper.items()],
        bases=(ErmConfig,),
        namespace={"__post_init__": check},
        frozen=True,
        kw_only=True,
    )
    powers = {key: math.log10(value) for key, value in hyper.items() if value > 0}
    search = {key: f"log10({power - 1:.4g}, {power + 1:.4g})" for key, power in powers.items()}

    @functools.cache
    def width(_: int) -> int:
        return FROZEN_BOTTLENECK if _reads_features(penalty, hyper) else 0

    return AlgorithmSpec(
        name=name,
        factory=Penalized.build,
        config=config,
        defaults={"frozen": {"bottleneck": width}},
        search=search,
        batchable=True,
    )
