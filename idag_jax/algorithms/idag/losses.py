"""iDAG's losses on its prototypes: reconstruction (lines 13-14) and contrast (lines 17-18)."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Scalar, ScalarLike

from idag_jax.algorithms.idag.prototypes import Labels, RowMask, class_members, is_seen
from idag_jax.core.collectives import gather
from idag_jax.core.meshes import on_any_mesh
from idag_jax.core.numerics import masked_mean, norm, normalize
from idag_jax.dag.matrices import Matrix


@on_any_mesh
def contrastive_loss(
    features: Float[Array, "batch domain features"],
    bank: Float[Array, "*domain classes features"],
    labels: Labels,
    *,
    mask: RowMask | None = None,
    temperature: ScalarLike = 0.07,
    evidence: Float[Array, "batch domain classes"] | float = 0.0,
    against_batch: bool | Array = True,
    axis_name: str | None = None,
) -> Scalar:
    """Draws each example toward its class's prototype, and away from the other examples.

    Computes the mean of `−log(exp(z·p/τ) / Σₖ exp(z·k/τ))` for features z of unit length, where p
    is z's own prototype and k runs over the bank and the rest of the batch (lines 17-18).

    Args:
        features: [batch, domain, features]. They are scaled to unit length here.
        bank: `Prototypes.in_domain` with the raw features, for the paper's ν loss; or
            `Prototypes.cross_domain` with the masked features, for its μ loss.
        labels: Integers from 0, [batch, domain].
        mask: [batch, domain], False for rows that are padding.
        temperature: τ, which divides the similarities.
        evidence: What is known of each example's class from elsewhere, as [batch, domain, classes]
            logits. It is added to the prototypes' similarities, so the features need not repeat it.
        against_batch: False leaves the batch out of k. Use that with `evidence`, or telling the
            examples apart brings it back into the features.
        axis_name: The mapped axis under `pmap` or `shard_map`. The loss is then the whole batch's,
            on every device, so average the gradients over that axis as usual.

    Returns:
        A non-negative scalar.

    Example:
        >>> z, y = jnp.array([[[1.0, 0.0]], [[0.0, 1.0]]]), jnp.array([[0], [1]])
        >>> right, wrong = (idag_jax.contrastive_loss(z, jnp.eye(2), each) for each in (y, 1 - y))
        >>> round(float(right), 3), round(float(wrong), 3)
        (0.0, 14.286)
    """
    members = class_members(features, labels, mask, bank.shape[-2])
    evidence = jnp.broadcast_to(jnp.asarray(evidence, features.dtype), members.shape)
    features, members, evidence = gather((normalize(features), members, evidence), axis_name)
    bank = jnp.broadcast_to(bank, (features.shape[1], *bank.shape[-2:]))
    present = jax.lax.collapse(members.any(-1), 0, 2)
    rows = jax.lax.collapse(features, 0, 2)

    # The temperature would magnify the rounding of an accelerator's usual products.
    to_bank = jnp.einsum("bdf,dcf->bdc", features, bank, precision="highest") / temperature
    to_bank += evidence
    positive = jnp.sum(to_bank * members, axis=-1).ravel()
    excluded = jnp.finfo(features.dtype).min
    to_bank = jnp.where(is_seen(bank) | (members > 0), to_bank, excluded)
    others = present & ~jnp.eye(len(rows), dtype=bool)
    to_batch = jnp.matmul(rows, rows.T, precision="highest") / temperature
    to_batch = jnp.where(others & against_batch, to_batch, excluded)
    candidates = jnp.concatenate([jax.lax.collapse(to_bank, 0, 2), to_batch], axis=-1)
    return masked_mean(jax.nn.logsumexp(candidates, axis=-1) - positive, present)


def _class_mean_code(
    bank: Float[Array, "domain classes features"],
) -> Float[Array, "classes features"]:
    """Encodes the label, for each feature, as that feature's standardised class mean.

    One edge weight can then say "this feature is a function of the label" for any number of
    classes, in any order. With two classes the code is ±1.
    """
    domains = is_seen(bank).sum(0)[:, None]
    classes = jnp.maximum(jnp.sum(domains > 0), 1)
    means = bank.sum(0) / jnp.maximum(domains, 1)
    centred = jnp.where(domains > 0, means - means.sum(0) / classes, 0)
    spread = jnp.sqrt(jnp.square(centred).sum(0) / classes)
    return centred / jnp.maximum(spread, 1e-6)


def reconstruction_loss(
    A: Matrix,
    bank: Float[Array, "domain classes features"],
    classifier: Callable[[Array], Array],
    *,
    distance: Literal["norm", "cosine"] = "norm",
    label_code: Literal["class-mean", "index"] = "class-mean",
    causes: Float[Array, " features"] | None = None,
) -> Scalar:
    """Scores how well a graph rebuilds each prototype, and its label, from their parents.

    Computes `Σ ‖[A v]₁…d − ν‖ + cross_entropy(classifier(a ∘ ν), y)` over the prototypes ν, where
    v is ν with its label y appended and a is the label's row of A (lines 13-14). This is the loss
    that trains the graph.

    Args:
        A: [features + 1, features + 1], with the label last, such as `DagLayer.adjacency.matrix`.
        bank: `Prototypes.in_domain`.
        classifier: The second classifier, from [..., features] to [..., classes].
        distance: "norm" is the paper's sum of ℓ2 norms, and "cosine" its authors' mean cosine
            distance.
        label_code: How the label enters v. "class-mean" is each feature's standardised class mean.
            The authors' "index" makes results depend on the order of the classes.
        causes: If given, it takes the place of a. The authors use the label's row of `exp(A∘A)`.

    Returns:
        A non-negative scalar.

    Example:
        With no edges among the features, each of the two unit prototypes is missed by 1:

        >>> A, bank = idag_jax.dag.init_adjacency(2).matrix, jnp.eye(2)[None]
        >>> round(float(idag_jax.reconstruction_loss(A, bank, lambda v: 100 * v)), 3)
        2.0
    """
    if distance not in ("norm", "cosine") or label_code not in ("class-mean", "index"):
        raise ValueError(
            "distance is norm or cosine, and label_code is class-mean or index, not "
            f"{distance!r} and {label_code!r}."
        )
    if bank.ndim != 3 or A.shape != (bank.shape[-1] + 1,) * 2:
        raise ValueError(
            "The bank must be [domains, classes, features], and A must have a node for each "
            f"feature and one for the label, not {bank.shape} and {A.shape}."
        )
    seen, classes = is_seen(bank), jnp.arange(bank.shape[1])
    label = classes[:, None] if label_code == "index" else _class_mean_code(bank)
    rebuilt = bank @ A[:-1, :-1].T + label * A[:-1, -1]
    label_error = optax.softmax_cross_entropy_with_integer_labels(
        classifier(bank * (A[-1, :-1] if causes is None else causes)),
        jnp.broadcast_to(classes, seen.shape),
    )
    if distance == "cosine":
        return masked_mean(1 - jnp.sum(normalize(rebuilt) * bank, -1) + label_error, seen)
    return jnp.sum(norm(rebuilt - bank) + label_error, where=seen)
