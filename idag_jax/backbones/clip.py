"""CLIP's image encoder (Radford and others, 2021). Layers are named as in Transformers."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from idag_jax.backbones.vit import EMBEDDING_INIT, ViT


class ClipImageTower(ViT):
    """Maps images to the class token after the last norm, before the projection shared with texts.

    The default is ViT-B/32.
    """

    patch: int = 32
    grid: int = 7
    epsilon: float = 1e-5
    activation: str = "quick_gelu"

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows height width 3"], train: bool = False
    ) -> Float[Array, "rows features"]:
        prefix, shape = "vision_model.embeddings", (1 + self.grid**2, self.width)
        token = self.param(f"{prefix}.class_embedding", EMBEDDING_INIT, (self.width,))
        positions = self.param(f"{prefix}.position_embedding.weight", EMBEDDING_INIT, shape)
        patches = self.embed_patches(x, positions[1:], f"{prefix}.patch_embedding", use_bias=False)
        token = jnp.broadcast_to(token + positions[0], (len(x), 1, self.width))
        x = self.norm(jnp.concatenate([token, patches], axis=1), "vision_model.pre_layrnorm")
        x = self.encode(x, "vision_model.encoder.layers", only_first=True)
        return self.norm(x[:, 0], "vision_model.post_layernorm")
