"""Flax modules from inputs to features. Any other module serves as well."""

from idag_jax.backbones.convnet import ConvNet
from idag_jax.backbones.mlp import MLP

__all__ = ["MLP", "ConvNet"]
