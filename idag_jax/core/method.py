"""`Method`, the base of every built-in algorithm, and the training step that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from idag_jax.core import collectives
from idag_jax.core.batches import as_arrays, check_batch, flat_rows, leading_shape, with_mask
from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Batch, ExtraLoss, Inputs, LoopHints, Metrics, State
from idag_jax.core.descent import Descent
from idag_jax.core.meshes import for_any_mesh
from idag_jax.core.model import Backbone, Featurizer, init_linear
from idag_jax.core.optimizer import coupled_adam, injected
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Head, Outcome, Shared, first_hyper, inference_features
from idag_jax.core.tasks import Classification, Task


@dataclass(frozen=True)
class Method:
    """The base class of a method with state or parameters of its own. As it stands, it is ERM.

    A step runs the backbone and passes its [batch, domain, features] array to `objective`. It
    descends `supervised_weight · loss(head(features), y) + penalty`. Sharding, views, batch
    statistics and the optimiser are taken care of. `build` is the factory for an `AlgorithmSpec`.
    A subclass that sets `needs_classes = True` refuses regression.

    Attributes:
        task: `Classification(n)` or `Regression()`.
        config: A subclass of `ErmConfig`. Read its `float` fields from `state.hyper`.
        network: The backbone with its bottleneck.

    Example:
        Pull each domain's mean feature toward a running mean of all of them:

        >>> class Centred(idag_jax.Method):
        ...     def init(self, key, features):
        ...         params, _ = super().init(key, features)
        ...         return params, {"centre": jnp.zeros(features.shape[-1])}
        ...
        ...     def objective(self, state, features, batch):
        ...         centre = 0.9 * state.extra["centre"] + 0.1 * features.mean((0, 1))
        ...         gap = jnp.square(features.mean(0) - centre).mean()
        ...         return idag_jax.Outcome(self.head(state), gap, {"centre": centre}, {"gap": gap})
        >>> algorithm = Centred.build(idag_jax.backbones.MLP((8,)), task=idag_jax.Classification(2))
        >>> "gap" in idag_jax.fit(algorithm, [batch]).history[0]
        True
    """

    task: Task
    config: Any
    network: Featurizer

    featurizer: ClassVar[type[Featurizer]] = Featurizer
    needs_classes: ClassVar[bool] = False
    betas: ClassVar[tuple[float, float]] = (0.9, 0.999)
    """Those of the default optimiser, Adam."""

    def __post_init__(self) -> None:
        if self.needs_classes and not isinstance(self.task, Classification):
            raise ValueError("This method needs classes, and does not apply to regression.")

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        """Returns the groups to add to `state.params`, and the first `state.extra`.

        Of `features`, use only the shape and the type.
        """
        classifier = init_linear(key, features.shape[-1], self.task.num_outputs, features.dtype)
        return {"classifier": classifier}, {}

    def first_state(self, state: State) -> State:
        """Completes the first state, for example with a copy of the starting weights."""
        return state

    def start(self, state: State, batch: Batch, features: Features) -> State:
        """Like `first_state`, for a state that depends on the shapes of a batch or its features."""
        return state

    @staticmethod
    def step_key(state: State) -> PRNGKeyArray:
        """Returns a random key that follows the seed and the step."""
        return jax.random.fold_in(jax.random.fold_in(state.key, state.step), 2**31 - 1)

    def network_inputs(self, state: State, batch: Batch) -> Inputs:
        """Returns what the backbone is run on, for `objective`."""
        return batch["x"]

    def cleaned(self, state: State, x: Inputs) -> Inputs:
        """Changes [rows, ...] before the backbone sees them, in training and in prediction."""
        return x

    def predict(self, state: State, x: Inputs) -> Array:
        return self.head(state)(
            inference_features(self.network, state, self.cleaned(state, as_arrays(x)))
        )

    def selected_features(self, state: State, features: Array) -> Array:
        """Returns what `Algorithm.features` gives. Override it if the head masks its input."""
        return features

    def head(self, state: State) -> Head:
        """Returns the function from features to outputs with which the model predicts."""
        return state.params["classifier"]

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        """Returns the step's head, penalty, next `state.extra` and metrics."""
        return Outcome(self.head(state), 0.0, state.extra, {})

    def take_step(self, state: State, batch: Batch, descent: Descent) -> tuple[State, Metrics]:
        """Takes the step. Override it to work on gradients, or to take inner steps."""
        gradients, report = descent.gradient(lambda at: descent.loss(at, batch), state)
        return descent.apply(state, batch, gradients, report), report.metrics

    def optimizer(self, given: optax.GradientTransformation) -> optax.GradientTransformation:
        """Returns the optimiser to use. Wrap `given` to treat a group of parameters differently."""
        return given

    def project(self, params: Any) -> Any:
        """Restores constraints on the parameters after the optimiser's step."""
        return params

    @property
    def warmup_steps(self) -> int:
        """The number of steps before the method is fully on. No checkpoint of these is selected."""
        return 0

    def extend(self, algorithm: Algorithm) -> Algorithm:
        """Returns the algorithm with any further functions, such as `outer` or `refitting`.

        Add them with `dataclasses.replace`.
        """
        return algorithm

    @classmethod
    def spec(cls, name: str, config: type, **fields: Any) -> AlgorithmSpec:
        """Returns the method's `AlgorithmSpec`, with any further `fields` such as `search`.

        The spec is `batchable`, so the method must read its `float` settings from `state.hyper`.
        """
        return AlgorithmSpec(name=name, factory=cls.build, config=config, batchable=True, **fields)

    @classmethod
    def build(
        cls, backbone: Backbone, *, task: Task, config: Any = None, **shared: Unpack[Shared]
    ) -> Algorithm:
        """Joins the method to a backbone. The arguments are those of `idag_jax.idag`."""
        config = config or ErmConfig()
        method = cls(task, config, cls.featurizer(backbone, config.bottleneck))
        algorithm = _assemble(method, getattr(backbone, "steps_per_dispatch", 1), **shared)
        return for_any_mesh(method.extend(algorithm))


def _assemble(
    method: Method,
    steps_per_dispatch: int,
    *,
    num_domains: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    axis_name: str | None = None,
    extra_losses: Sequence[ExtraLoss] = (),
) -> Algorithm:
    """Builds `init`, `step`, `predict` and `features` around a method and its network."""
    task, config, network = method.task, method.config, method.network
    optimizer = optimizer or coupled_adam(betas=method.betas)
    transform = optax.with_extra_args_support(method.optimizer(optimizer))
    descent = Descent(method, transform, axis_name, extra_losses)

    @jax.jit
    def init(key: PRNGKeyArray, batch: Batch) -> State:
        network_key, method_key, step_key = jax.random.split(key, 3)
        x = batch["x"]
        flat, variables = network.init_with_output(network_key, flat_rows(x), False)
        features = flat.reshape(*leading_shape(x), -1)
        groups, extra = method.init(method_key, features)
        model_state = dict(variables)
        params = {"network": model_state.pop("params", {}), **groups}
        opt_state = transform.init(params)
        numbers = first_hyper(config, extra_losses)
        hyper = {name: jnp.asarray(value, flat.dtype) for name, value in numbers.items()}
        state = State(
            params=params,
            model_state=model_state,
            opt_state=opt_state,
            hyper=hyper | jax.tree.map(jnp.copy, injected(opt_state)),
            step=jnp.zeros((), jnp.int32),
            key=jax.random.key_data(step_key),
            extra=extra,
        )
        return method.first_state(method.start(state, batch, features))

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        check_batch(batch, task, num_domains)
        batch = collectives.gather(dict(batch), axis_name)
        after, metrics = method.take_step(state, with_mask(batch), descent)
        return after.replace(step=state.step + 1), metrics

    def predict(state: State, x: Inputs) -> Array:  # A function of its own, which `jit` can hash.
        return method.predict(state, x)

    def features(state: State, x: Inputs) -> Array:
        network_features = inference_features(network, state, method.cleaned(state, as_arrays(x)))
        return method.selected_features(state, network_features)

    hints = LoopHints(num_domains, method.warmup_steps, steps_per_dispatch)
    return Algorithm(
        task=task, init=init, step=step, predict=predict, features=features, hints=hints
    )
