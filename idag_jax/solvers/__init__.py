"""Models that are solved on all the training rows at once, with no training steps.

`auto` chooses between `linear` (heads on a backbone's features) and `tables`. The other modules are
what those two share: folds, the linear objective, blending, shortcuts and reports.
"""
