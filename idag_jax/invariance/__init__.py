"""What varies between domains: moments that add up, and the test for the label's children."""

from idag_jax.invariance.children import Children, Thresholds, find_children

__all__ = ["Children", "Thresholds", "find_children"]
