"""The paper's scores as differentiable functions of the adjacency matrix. Lower is better."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from idag_jax.dag.matrices import Matrix


def residual_variances(A: Matrix, covariance: Float[Array, "*domains n n"]) -> Array:
    """Computes the variance of ``v − Av`` for each node."""
    B = jnp.eye(len(A), dtype=A.dtype) - A
    return jnp.sum(jnp.matmul(B, covariance, precision="highest") * B, axis=-1)


def least_squares(A: Matrix, covariance: Matrix) -> Scalar:
    """Computes Eq. 30, which finds the true graph only if all noise variances are equal."""
    return residual_variances(A, covariance).sum() / 2


def likelihood(
    A: Matrix,
    pooled: Matrix,
    within: Float[Array, "domains n n"],
    domain_shares: Float[Array, " domains"],
    shared: Bool[Array, " n"],
) -> Scalar:
    """Computes the negative log-likelihood of Eq. 37, averaged over the rows.

    A node that is not `shared` has a mean and a noise variance of its own in each domain.
    """
    by_domain = domain_shares @ jnp.log(residual_variances(A, within))
    log_variances = jnp.where(shared, jnp.log(residual_variances(A, pooled)), by_domain)
    return log_variances.sum() / 2 - jnp.linalg.slogdet(jnp.eye(len(A), dtype=A.dtype) - A)[1]
