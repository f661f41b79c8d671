"""Networks that map inputs to features. Any other Flax module can be a backbone too."""

from idag_jax.backbones.convnet import ConvNet
from idag_jax.backbones.micro_batches import in_micro_batches
from idag_jax.backbones.mlp import MLP
from idag_jax.backbones.pretrained import pretrained
from idag_jax.core.early_features import early_features

__all__ = ["MLP", "ConvNet", "early_features", "in_micro_batches", "pretrained"]
