"""CycleGAN (Zhu, Park, Isola and Efros, 2017), which learns RICE's views from unpaired images."""

from rice_jax.cyclegan.algorithm import CycleGanConfig, cyclegan

__all__ = ["CycleGanConfig", "cyclegan"]
