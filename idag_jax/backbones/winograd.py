"""A 3×3 convolution in a quarter of the multiplications: F(4×4, 3×3) of Lavin and Gray (2016).

Convolving is the transpose of multiplying polynomials, which is done by evaluating both at six
points, multiplying the values and interpolating. Every stage here is one matrix product.
In float32 the relative error is 2e-6.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

TILE = 4
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # The sixth point is infinity.
_SIDE = len(_POINTS) + 1


def _evaluation_matrix(coefficients: int) -> NDArray[np.float64]:
    """Builds the matrix that maps a polynomial in two variables to its values at 36 points."""
    along = np.vstack([np.vander(_POINTS, coefficients, True), np.eye(coefficients)[-1]])
    return np.kron(along, along)


def convolve_3x3(
    x: Float[Array, "rows height width channels"],
    kernel: Float[Array, "3 3 channels outputs"],
    padding: int,
) -> Float[Array, "rows down across outputs"]:
    """Convolves with a 3×3 kernel and a stride of 1."""
    rows, *sides, channels = x.shape
    height, width = (side + 2 * padding - 2 for side in sides)
    down, across = -(-height // TILE), -(-width // TILE)
    margins = [
        (padding, (tiles + 1) * TILE - side - padding)
        for tiles, side in zip((down, across), sides, strict=True)
    ]
    x = jnp.pad(x, [(0, 0), *margins, (0, 0)])
    x = x.reshape(rows, down + 1, TILE, across + 1, TILE, channels).transpose(2, 4, 0, 1, 3, 5)
    x = jnp.concatenate([x[:, :, :, :-1], x[:2, :, :, 1:]], axis=0)  # Tiles overlap by 2.
    x = jnp.concatenate([x[:, :, :, :, :-1], x[:, :2, :, :, 1:]], axis=1)

    def transform(matrix: NDArray[np.floating], array: Array) -> Array:
        return jnp.asarray(matrix, array.dtype) @ array.reshape(matrix.shape[1], -1)

    tiles = transform(np.linalg.inv(_evaluation_matrix(_SIDE)).T, x).reshape(_SIDE**2, -1, channels)
    weights = transform(_evaluation_matrix(3), kernel).reshape(_SIDE**2, channels, -1)
    y = transform(_evaluation_matrix(TILE).T, tiles @ weights).reshape(
        TILE, TILE, rows, down, across, -1
    )
    y = y.transpose(2, 3, 0, 4, 1, 5).reshape(rows, down * TILE, across * TILE, -1)
    return y[:, :height, :width]
