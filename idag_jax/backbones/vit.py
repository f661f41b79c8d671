"""The transformer encoder, and the vision transformer of ViT (Dosovitskiy et al.) and DINOv2."""

import functools
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from idag_jax.core.early_features import early_features

EMBEDDING_INIT = nn.initializers.normal(0.02)
ACTIVATIONS: dict[str, Any] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
}
"""The forms of GELU, by their names in Transformers."""


def _bicubic(source: int, target: int) -> NDArray[np.float32]:
    """Builds PyTorch's bicubic resampling as a matrix. Its a is −0.75, where JAX's is −0.5."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    t = np.abs(centres[:, None] - taps)
    weights = np.where(t <= 1, (1.25 * t - 2.25) * t * t + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    return np.einsum("ot,ots->os", weights, np.eye(source)[taps.clip(0, source - 1)]).astype("f")


def _attend_by_products(query: Array, key: Array, value: Array) -> Array:
    """Computes attention as matrix products batched over the heads, which is faster on a CPU."""
    query, key, value = (z.swapaxes(1, 2) for z in (query, key, value))
    scores = jnp.matmul(
        query * query.shape[-1] ** -0.5,
        key.swapaxes(2, 3),
        preferred_element_type=jnp.promote_types(query.dtype, jnp.float32),
    )
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = (weights.astype(value.dtype) @ value) / weights.sum(-1, keepdims=True)
    return mixed.astype(value.dtype).swapaxes(1, 2)


class _Block(nn.Module):
    """Applies attention and then an MLP, each after a layer norm."""

    heads: int
    mlp_width: int
    layer_scale: bool
    epsilon: float
    dtype: Any
    activation: str
    lora_rank: int

    @nn.compact
    def __call__(self, x: Array, queries: int) -> Array:
        """Returns the outputs of the first `queries` tokens, which attend to all the tokens."""
        width, by_head = x.shape[-1], (self.heads, -1)
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, self.epsilon, self.dtype, use_fast_variance=False)

        def scaled(y: Array, name: str) -> Array:
            return y * self.param(name, nn.initializers.ones, (width,)) if self.layer_scale else y

        def projected(z: Array, role: str) -> Array:
            name = f"attention.attention.{role}"
            y = dense(width, name=name)(z)
            if self.lora_rank and role != "key":
                low = dense(self.lora_rank, False, name=f"{name}.lora_in")(z)
                zeros = nn.initializers.zeros
                y += dense(width, False, kernel_init=zeros, name=f"{name}.lora_out")(low)
            return y.reshape(*z.shape[:2], *by_head)

        y = norm(name="norm1")(x)
        query = projected(y[:, :queries], "query")
        key, value = projected(y, "key"), projected(y, "value")
        y = jax.lax.platform_dependent(
            query, key, value, cpu=_attend_by_products, default=jax.nn.dot_product_attention
        ).reshape(x.shape[0], queries, width)
        y = dense(width, name="attention.output.dense")(y)
        x = x[:, :queries] + scaled(y, "layer_scale1.lambda1")
        y = dense(self.mlp_width, name="mlp.fc1")(norm(name="norm2")(x))
        y = ACTIVATIONS[self.activation](y)
        return x + scaled(dense(width, name="mlp.fc2")(y), "layer_scale2.lambda1")


class Encoder(nn.Module):
    """Holds a transformer's size and applies its blocks. The default size is base."""

    width: int = 768
    depth: int = 12
    heads: int = 12
    mlp_width: int | None = None
    """Four times the width, if None."""
    layer_scale: bool = False
    epsilon: float = 1e-6
    activation: str = "gelu"
    dtype: Any = None
    remat: bool = False
    train_blocks: int = 0
    """If above 0, only this many of the last blocks train, with the layers that follow them."""
    lora_rank: int = 0
    """If above 0, only LoRA's adapters train, on the queries and values of those blocks."""

    @property
    def hidden_width(self) -> int:
        return self.mlp_width or 4 * self.width

    @nn.nowrap
    def block_trains(self, index: int) -> bool:
        return not self.train_blocks or index >= self.depth - self.train_blocks

    @nn.nowrap
    def trains(self, layer: str) -> bool:
        """Tells whether the layer or parameter with this dotted name trains."""
        if self.lora_rank:
            return ".lora_" in layer
        if block := re.search(r"encoder\.layers?\.(\d+)\.", layer):
            return self.block_trains(int(block[1]))
        return not (self.train_blocks and re.search("embeddings|pre_layrnorm", layer))

    @nn.nowrap
    def encode(self, x: Array, name: str, *, only_first: bool) -> Array:
        """Applies the blocks `name.0`, `name.1`, ... to [rows, tokens, width].

        With `only_first`, the last block computes and returns only the first token.
        """
        block: Any = nn.remat(_Block, static_argnums=(2,)) if self.remat else _Block
        fields = self.hidden_width, self.layer_scale, self.epsilon, self.dtype, self.activation
        for layer in range(self.depth):
            queries = 1 if only_first and layer == self.depth - 1 else x.shape[1]
            x = early_features(x) if layer == self.depth // 4 else x
            rank = self.lora_rank * self.block_trains(layer)
            x = block(self.heads, *fields, rank, name=f"{name}.{layer}")(x, queries)
        return x

    @nn.nowrap
    def norm(self, x: Array, name: str) -> Array:
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)(x)


class ViT(Encoder):
    """Maps images to the class token after the last norm. The default size is ViT-B/16.

    Layers are named as in Hugging Face's DINOv2.
    """

    patch: int = 16
    grid: int = 14
    """Patches to a side in the stored position embeddings, which are resampled for other sizes."""

    @nn.nowrap
    def embed_patches(self, x: Array, positions: Array, name: str, use_bias: bool = True) -> Array:
        """Projects each patch and adds its position's embedding, giving [rows, patches, width]."""
        if min(x.shape[1:3]) < self.patch:
            raise ValueError(f"Images must be at least one patch of {self.patch} pixels in size.")
        window = self.patch, self.patch
        x = nn.Conv(
            self.width,
            window,
            window,
            padding="VALID",
            use_bias=use_bias,
            dtype=self.dtype,
            name=name,
        )(x)
        grid = positions.reshape(self.grid, self.grid, -1)
        if x.shape[1:3] != grid.shape[:2]:
            down, across = (_bicubic(self.grid, size) for size in x.shape[1:3])
            grid = jnp.einsum("ia,jb,abw->ijw", down, across, grid, precision="highest")
        return jax.lax.collapse(x + grid, 1, 3)

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows height width 3"], train: bool = False
    ) -> Float[Array, "rows features"]:
        token = self.param("embeddings.cls_token", EMBEDDING_INIT, (1, 1, self.width))
        shape = 1, 1 + self.grid**2, self.width
        positions = self.param("embeddings.position_embeddings", EMBEDDING_INIT, shape)
        patches = self.embed_patches(x, positions[0, 1:], "embeddings.patch_embeddings.projection")
        token = jnp.broadcast_to(token + positions[:, :1], (x.shape[0], 1, self.width))
        x = jnp.concatenate([token, patches], axis=1)
        return self.norm(self.encode(x, "encoder.layer", only_first=True)[:, 0], "layernorm")
