"""Models that are solved on all the training rows at once, with no training steps."""
