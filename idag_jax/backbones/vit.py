"""The vision transformer (Dosovitskiy et al., 2021), which DINOv2 also is."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray


def _bicubic(source: int, target: int) -> NDArray[np.float32]:
    """PyTorch's bicubic resampling as a matrix. Its kernel has a = −0.75, where JAX's has −0.5."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    t = np.abs(centres[:, None] - taps)
    weights = np.where(t <= 1, (1.25 * t - 2.25) * t * t + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    return np.einsum("ot,ots->os", weights, np.eye(source)[taps.clip(0, source - 1)]).astype("f")


class _Block(nn.Module):
    heads: int
    layer_scale: bool
    epsilon: float
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, queries: int) -> Array:
        """Gives the first `queries` tokens, having attended to all."""
        width = x.shape[-1]
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, self.epsilon, self.dtype, use_fast_variance=False)

        def scaled(y: Array, name: str) -> Array:
            return y * self.param(name, nn.initializers.ones, (width,)) if self.layer_scale else y

        y = norm(name="norm1")(x)
        query, key, value = (
            dense(width, name=f"attention.attention.{name}")(z).reshape(
                *z.shape[:2], self.heads, -1
            )
            for name, z in (("query", y[:, :queries]), ("key", y), ("value", y))
        )
        y = jax.nn.dot_product_attention(query, key, value).reshape(len(x), queries, width)
        y = dense(width, name="attention.output.dense")(y)
        x = x[:, :queries] + scaled(y, "layer_scale1.lambda1")
        y = nn.gelu(dense(4 * width, name="mlp.fc1")(norm(name="norm2")(x)), approximate=False)
        return x + scaled(dense(width, name="mlp.fc2")(y), "layer_scale2.lambda1")


class ViT(nn.Module):
    """The class token after the last norm. The default is ViT-B/16.

    Layers are named as in Hugging Face's DINOv2.
    """

    width: int = 768
    depth: int = 12
    heads: int = 12
    patch: int = 16
    grid: int = 14
    """Patches to a side in the stored position embeddings, which are resampled for other sizes."""
    layer_scale: bool = False
    epsilon: float = 1e-12
    dtype: Any = None

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows height width 3"], train: bool = False
    ) -> Float[Array, "rows features"]:
        if min(x.shape[1:3]) < self.patch:
            raise ValueError(f"Images must be at least one patch of {self.patch} pixels in size.")
        patches = nn.Conv(
            self.width,
            (self.patch, self.patch),
            self.patch,
            padding="VALID",
            dtype=self.dtype,
            name="embeddings.patch_embeddings.projection",
        )(x)
        draw = nn.initializers.normal(0.02)
        token = self.param("embeddings.cls_token", draw, (1, 1, self.width))
        positions = self.param(
            "embeddings.position_embeddings", draw, (1, 1 + self.grid**2, self.width)
        )
        grid = positions[0, 1:].reshape(self.grid, self.grid, -1)
        if patches.shape[1:3] != grid.shape[:2]:
            down, across = (_bicubic(self.grid, size) for size in patches.shape[1:3])
            grid = jnp.einsum("ia,jb,abw->ijw", down, across, grid, precision="highest")
        token = jnp.broadcast_to(token + positions[:, :1], (len(x), 1, self.width))
        x = jnp.concatenate([token, jax.lax.collapse(patches + grid, 1, 3)], axis=1)
        for layer in range(self.depth):
            block = _Block(
                self.heads,
                self.layer_scale,
                self.epsilon,
                self.dtype,
                name=f"encoder.layer.{layer}",
            )
            x = block(x, 1 if layer == self.depth - 1 else x.shape[1])
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, name="layernorm")(x[:, 0])
