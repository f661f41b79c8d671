"""RICE: training whose predictions agree across causally invariant transformations."""

from rice_jax import cyclegan, transforms
from rice_jax.algorithm import RiceConfig, rice, rice_loss
from rice_jax.consistency import consistency_loss

__all__ = ["RiceConfig", "consistency_loss", "cyclegan", "rice", "rice_loss", "transforms"]
