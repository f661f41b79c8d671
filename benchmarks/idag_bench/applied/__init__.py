"""Commands for a user's own problem: fit, explain, export, discover, and the estimators."""
