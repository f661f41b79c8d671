"""iDAG, Algorithm 1: learn a DAG over features and label; predict from the label's ancestors."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from idag_jax import dag, optim
from idag_jax.algorithms.idag.exact_dag import exact_dag
from idag_jax.algorithms.idag.layer import mask_features
from idag_jax.algorithms.idag.losses import contrastive_loss, reconstruction_loss
from idag_jax.algorithms.idag.orientation import Orienting, children_of
from idag_jax.algorithms.idag.prototypes import (
    Prototypes,
    init_prototypes,
    num_prototypes,
    prototype_labels,
    update_prototypes,
)
from idag_jax.core.config import Config
from idag_jax.core.contract import Algorithm, Batch, ExtraLoss, Metrics, State
from idag_jax.core.model import Backbone, check_width, init_linear
from idag_jax.core.optimizer import followed_by
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Head, Outcome
from idag_jax.core.tasks import Task
from idag_jax.dag.constraints import Constraint, constraint_function
from idag_jax.dag.matrices import Precision

Mask = Float[Array, " features"]


@dataclass(frozen=True, kw_only=True)
class IdagConfig(Config):
    """Holds the settings of `idag` and `idag_features`.

    The defaults are the paper's or, where it is silent, those of its authors' code. Line numbers
    refer to the paper's Algorithm 1.

    Attributes:
        supervised_weight: The weight of the task's loss.
        reconstruction_weight: The weight of the loss that rebuilds prototypes through the graph.
        sparsity_weight: The weight of the graph's ℓ1 norm.
        in_domain_weight: The weight of the contrastive loss within each domain.
        cross_domain_weight: The weight of the contrastive loss across domains.
        prototype_momentum: The share of a prototype that each example leaves in place, below 1.
        temperature: Divides the similarities in both contrastive losses.
        penalty_growth: Multiplies the acyclicity penalty when h has not fallen enough.
        required_progress: The share of its last value to which h must fall.
        max_penalty: The ceiling of the acyclicity penalty.
        outer_every: The number of steps between updates of the multiplier and the penalty.
        warmup_steps: Until this step, the loss has only the supervised and in-domain terms.
        bottleneck: The width of the layers after the backbone. 0 is none. None is 512 behind a
            wider backbone, and otherwise none.
        reconstruction: "norm" is line 14's sum of ℓ2 norms over the prototypes. "cosine" is the
            authors' mean cosine distance.
        prototype_mask: What masks the second classifier's input. "parents" is the label's row of
            A (line 14). "ancestors" is its row of exp(A∘A), as in the authors' code.
        label_code: How the label enters the graph. "class-mean" is each feature's standardised
            class mean. The authors' "index" makes results depend on the order of the classes.
        constraint: The measure h of cycles: the paper's "exponential", "log_det", "polynomial" or
            "spectral". From Python it may be your own function of A.
        precision: What the constraint's matrix products round their inputs to in training.
        constrained: False leaves out the acyclicity terms, for an ablation.
        detach_mask: If True, the batch's losses send no gradient to the graph.
        regression_bins: How many quantile bins of a regression target stand in for classes.
        graph_learning_rate: If given, the graph has its own Adam at this constant rate, with no
            weight decay. Otherwise it shares the network's optimiser.
        exact_dag: If True, the mask comes from an exact DAG: the graph without its weak edges and
            those that close cycles. It is zero for all but the label's ancestors.
        orient: Whether to look for the label's children, which are features whose link to it
            differs between the training domains, and to predict without them. False is
            Algorithm 1 as printed, and so is True where there is no child.
    """

    reconstruction_weight: float = 1.0
    sparsity_weight: float = 1e-3
    in_domain_weight: float = 1.0
    cross_domain_weight: float = 1.0
    prototype_momentum: float = 0.99
    temperature: float = 0.07

    penalty_growth: float = 10.0
    required_progress: float = 0.25
    max_penalty: float = 1e6
    outer_every: int = 100
    warmup_steps: int = 200

    bottleneck: int | None = None
    reconstruction: Literal["norm", "cosine"] = "norm"
    prototype_mask: Literal["parents", "ancestors"] = "parents"
    label_code: Literal["class-mean", "index"] = "class-mean"
    constraint: Constraint = "exponential"
    precision: Precision = "float32"
    constrained: bool = True
    detach_mask: bool = True
    regression_bins: int = 4

    graph_learning_rate: float | None = None
    exact_dag: bool = False
    orient: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        constraint_function(self.constraint)
        for name in ("temperature", "outer_every", "regression_bins"):
            if getattr(self, name) == 0:
                raise ValueError(f"{name} must be above 0.")
        if self.prototype_momentum >= 1:
            raise ValueError("prototype_momentum must be below 1, or no prototype ever moves.")


def _graph(state: State) -> tuple[Array, Mask]:
    """Returns the graph through which the model predicts, and its mask."""
    A = state.params["graph"].matrix
    A = exact_dag(A) if "exact_dag" in state.extra else A
    return A, dag.acyclicity_and_mask(A)[1]


def _whole_graph(state: State) -> tuple[Any, ...]:
    """Returns the graph and its mask with a node for each child, placed before the label."""
    (A, mask), (children, _) = map(np.asarray, _graph(state)), children_of(state)
    places = [len(mask)] * children.count
    A = np.insert(np.insert(A, places, 0, axis=0), places, 0, axis=1)
    for index, strengths in enumerate(np.transpose(children.strengths)[: children.count]):
        A[len(mask) + index, -1] = np.sqrt(np.mean(strengths**2))
    return A, np.pad(mask, (0, len(places)))


class IdagMethod(Orienting):
    """Implements the part of Algorithm 1 that comes after the features."""

    config: IdagConfig

    @property
    def orients(self) -> bool:
        return self.config.orient

    @property
    def refit_every(self) -> int:
        return self.config.outer_every

    @property
    def classes(self) -> int:
        return num_prototypes(self.task, self.config.regression_bins)

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        (_, domains, width), dtype = features.shape, features.dtype
        check_width(features)
        first, second = jax.random.split(key)
        params = {
            "graph": dag.init_adjacency(width, dtype),
            "classifier": init_linear(first, width, self.task.num_outputs, dtype),
            "prototype_classifier": init_linear(second, width, self.classes, dtype),
        }
        return params, {
            "prototypes": init_prototypes(domains, self.classes, width, dtype),
            "lagrangian": dag.init_lagrangian(dtype=dtype),
            # A mark, so that the graph can be read from a state without its config.
            **({"exact_dag": jnp.ones((), bool)} if self.config.exact_dag else {}),
        }

    def optimizer(self, given: optax.GradientTransformation) -> optax.GradientTransformation:
        if self.config.graph_learning_rate is not None:
            given = optax.partition(
                {"graph": optax.adam(self.config.graph_learning_rate), "rest": given},
                lambda params: {name: "graph" if name == "graph" else "rest" for name in params},
            )
        return followed_by(given, optim.project_graph())

    def selected_features(self, state: State, features: Array) -> Array:
        return features * _graph(state)[1]

    def head(self, state: State) -> Head:
        return lambda features: state.params["classifier"](self.selected_features(state, features))

    def contrast(
        self, state: State, features: Features, masked: Features, batch: Batch, **options: Any
    ) -> tuple[Metrics, Prototypes]:
        """Updates the prototypes and computes both contrastive losses (lines 7-12, 17-18)."""
        labels, hyper = prototype_labels(self.task, batch, self.classes), state.hyper
        banks = update_prototypes(
            state.extra["prototypes"],
            features,
            masked,
            labels,
            mask=batch["mask"],
            momentum=hyper["prototype_momentum"],
        )
        loss: Any = functools.partial(
            contrastive_loss,
            labels=labels,
            mask=batch["mask"],
            temperature=hyper["temperature"],
            **options,
        )
        in_domain, cross_domain = loss(features, banks.in_domain), loss(masked, banks.cross_domain)
        return {"in_domain": in_domain, "cross_domain": cross_domain}, banks

    def after_warmup(self, state: State, loss: Scalar) -> Scalar:
        return jnp.where(state.step >= self.config.warmup_steps, loss, 0)

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        params, hyper, lagrangian = state.params, state.hyper, state.extra["lagrangian"]
        config, ones = self.config, jnp.ones_like(features[0, 0])
        ancestors, h = mask_features(
            params["graph"], ones, False, config.constraint, config.precision
        )
        mask = _graph(state)[1] if config.exact_dag else ancestors
        mask = jax.lax.stop_gradient(mask) if config.detach_mask else mask
        evidence, extra = self.explained(state, batch)

        def head(features: Features) -> Array:
            return params["classifier"](features * mask) + evidence

        explained = {"evidence": evidence, "against_batch": ~self.explains(state)}
        terms, prototypes = self.contrast(state, features, features * mask, batch, **explained)
        terms |= {
            "reconstruction": reconstruction_loss(
                params["graph"].matrix,
                prototypes.in_domain,
                params["prototype_classifier"],
                distance=config.reconstruction,
                label_code=config.label_code,
                causes=ancestors if config.prototype_mask == "ancestors" else None,
            ),
            "sparsity": params["graph"].l1_norm,
            "constraint": dag.constraint_loss(lagrangian, h),
        }
        later = self.config.constrained * terms["constraint"] + sum(
            hyper[f"{name}_weight"] * terms[name]
            for name in ("cross_domain", "reconstruction", "sparsity")
        )
        penalty = hyper["in_domain_weight"] * terms["in_domain"]
        penalty += self.after_warmup(state, later) + self.dependence(state, head(features), batch)
        diagnostics = {"multiplier": lagrangian.multiplier, "penalty": lagrangian.penalty}
        warming = state.step < self.config.warmup_steps
        unused = warming | (hyper["reconstruction_weight"] == 0)
        resting = {"prototype_classifier": unused}
        return Outcome(
            resting=resting | ({"graph": warming} if self.config.detach_mask else {}),
            head=head,
            penalty=penalty,
            extra=extra | {"prototypes": prototypes},
            metrics=terms | diagnostics | {"h": h, "peak_h": h},
        )

    def outer(self, state: State) -> State:
        """Updates the Lagrangian (lines 22-27), once the warm-up is over."""
        hyper, before = state.hyper, state.extra["lagrangian"]
        outer = optim.augmented_lagrangian(
            hyper["penalty_growth"], hyper["required_progress"], hyper["max_penalty"]
        )
        h = constraint_function(self.config.constraint)(state.params["graph"].matrix)
        _, after = outer.update(h, before)
        due = state.step > self.config.warmup_steps
        lagrangian = jax.tree.map(lambda new, old: jnp.where(due, new, old), after, before)
        return state.replace(extra=state.extra | {"lagrangian": lagrangian})

    @property
    def warmup_steps(self) -> int:
        return self.config.warmup_steps

    def extend(self, algorithm: Algorithm) -> Algorithm:
        algorithm = super().extend(algorithm)
        return dataclasses.replace(algorithm, outer=self.outer, outer_every=self.config.outer_every)


def idag(
    backbone: Backbone,
    *,
    task: Task,
    num_domains: int | None = None,
    config: IdagConfig | None = None,
    optimizer: optax.GradientTransformation | None = None,
    axis_name: str | None = None,
    extra_losses: Sequence[ExtraLoss] = (),
) -> Algorithm:
    """Builds iDAG, which learns a DAG on the features and predicts from the label's ancestors.

    The head sees `φ(x) ∘ m`, where m is the label's row of `exp(A∘A)`: it is zero for a feature
    that is no ancestor of the label. The loss is a weighted sum of the task's loss, the prototypes'
    reconstruction through A, `‖A‖₁` and two contrastive losses, subject to `h(A) = 0`.

    That says what predicts the label, but not which way the arrow points. So it also compares the
    training domains, and keeps the network from using the label's children. That takes two passes
    over the training data, which `fit` makes. In a loop of your own, call `idag_jax.refit`.

    Args:
        backbone: Maps [rows, ...] to features. It is passed `train`, `training`, `is_training` or
            `deterministic` if it takes one.
        task: `Classification(n)` or `Regression()`.
        num_domains: If given, the length that axis 1 of every batch must have.
        config: The method's settings. Its floats become `state.hyper`.
        optimizer: Any Optax optimiser; by default Adam at 1e-3. Numbers given through
            `optax.inject_hyperparams` join `state.hyper`.
        axis_name: The mapped axis, when `step` runs under `pmap` or `shard_map`.
        extra_losses: Terms to add, such as `rice_jax.rice_loss(...)`.

    Returns:
        An `Algorithm`, to pass to `fit`. Its batches hold `x`, [batch, domain, ...], and `y`,
        [batch, domain].

    Example:
        >>> algorithm = idag_jax.idag(idag_jax.backbones.MLP((8,)), task=idag_jax.Classification(2))
        >>> state = algorithm.init(jax.random.key(0), batch)
        >>> state.params["graph"].matrix.shape  # Eight features and the label.
        (9, 9)
    """
    return IdagMethod.build(
        backbone,
        task=task,
        config=config or IdagConfig(),
        num_domains=num_domains,
        optimizer=optimizer,
        axis_name=axis_name,
        extra_losses=extra_losses,
    )


DEFAULTS = {
    # A table's classes are noisy and form no clusters, so the contrastive weights are the lowest
    # that the paper searches.
    "table": {"warmup_steps": 0, "in_domain_weight": 0.1, "cross_domain_weight": 0.1},
    "fine-tuned": {"bottleneck": 512},
}
# The spaces are Table E.2 of the paper's appendix.
SHARED_SEARCH = {
    "sparsity_weight": "uniform(0, 0.1)",
    "prototype_momentum": "uniform(0.99, 0.999)",
    "in_domain_weight": "uniform(0.1, 2)",
    "cross_domain_weight": "uniform(0.1, 2)",
}
_PRETRAINED = {"max_penalty": "log10(5, 8)", "reconstruction_weight": "uniform(0.01, 2)"}
SPEC = AlgorithmSpec(
    name="idag",
    factory=idag,
    config=IdagConfig,
    defaults=DEFAULTS,
    search={
        "max_penalty": "log10(5, 9)",
        "frozen": _PRETRAINED | SHARED_SEARCH,
        "fine-tuned": _PRETRAINED | SHARED_SEARCH,
    },
    graph=_whole_graph,
    children=children_of,
    batchable=True,
)
