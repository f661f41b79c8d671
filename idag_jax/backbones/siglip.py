"""SigLIP (Zhai et al., 2023): two transformers that put images and texts in one space."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from idag_jax.backbones.vit import ACTIVATIONS, EMBEDDING_INIT, Encoder, ViT

RENAMES = {
    "attention.attention.query": "self_attn.q_proj",
    "attention.attention.key": "self_attn.k_proj",
    "attention.attention.value": "self_attn.v_proj",
    "attention.output.dense": "self_attn.out_proj",
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
}


class _AttentionPool(nn.Module):
    """Pools the tokens with one learned query and an MLP. It is small, so it stays in float32."""

    heads: int
    mlp_width: int
    activation: str

    @nn.compact
    def __call__(self, x: Float[Array, "rows tokens width"]) -> Float[Array, "rows width"]:
        rows, _, width = x.shape
        probe = self.param("probe", EMBEDDING_INIT, (1, 1, width))
        inputs = jnp.broadcast_to(probe, (rows, 1, width)), x, x
        weights = self.param("attention.in_proj_weight", EMBEDDING_INIT, (3 * width, width))
        biases = self.param("attention.in_proj_bias", nn.initializers.zeros, (3 * width,))
        parts = jnp.split(weights, 3), jnp.split(biases, 3)
        query, key, value = (
            (z @ weight.T + bias).reshape(*z.shape[:2], self.heads, -1)
            for z, weight, bias in zip(inputs, *parts, strict=True)
        )
        x = jax.nn.dot_product_attention(query, key, value).reshape(rows, width)
        x = nn.Dense(width, name="attention.out_proj")(x)
        y = nn.LayerNorm(1e-6, use_fast_variance=False, name="layernorm")(x)
        y = nn.Dense(self.mlp_width, name="mlp.fc1")(y)
        return x + nn.Dense(width, name="mlp.fc2")(ACTIVATIONS[self.activation](y))


class ImageTower(ViT):
    """Maps images to embeddings, which are not normalised. The default is B/16 at 224 pixels."""

    activation: str = "gelu_pytorch_tanh"

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows height width 3"], train: bool = False
    ) -> Float[Array, "rows features"]:
        prefix, shape = "vision_model.embeddings", (self.grid**2, self.width)
        positions = self.param(f"{prefix}.position_embedding.weight", EMBEDDING_INIT, shape)
        x = self.embed_patches(x, positions, f"{prefix}.patch_embedding")
        x = self.encode(x, "vision_model.encoder.layers", only_first=False)
        x = self.norm(x, "vision_model.post_layernorm")
        return _AttentionPool(
            self.heads, self.hidden_width, self.activation, name="vision_model.head"
        )(x)


class TextTower(Encoder):
    """Maps texts, padded to `length` tokens, to embeddings, which are not normalised."""

    activation: str = "gelu_pytorch_tanh"
    vocabulary: int = 32000
    length: int = 64
    features: int = 768

    @nn.compact
    def __call__(self, tokens: Int[Array, "texts length"]) -> Float[Array, "texts features"]:
        def embeddings(kind: str, count: int) -> Array:
            name = f"text_model.embeddings.{kind}_embedding.weight"
            return self.param(name, EMBEDDING_INIT, (count, self.width))

        x = embeddings("token", self.vocabulary)[tokens] + embeddings("position", self.length)
        # Only the last token is read. Attention ignores order, so reversing makes it the first.
        x = self.encode(x[:, ::-1], "text_model.encoder.layers", only_first=True)
        x = self.norm(x[:, 0], "text_model.final_layer_norm")
        return nn.Dense(self.features, name="text_model.head")(x)
