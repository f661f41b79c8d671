"""Moments of the features by domain, and the test for the label's children."""

from idag_jax.invariance.children import Children, Thresholds, find_children

__all__ = ["Children", "Thresholds", "find_children"]
