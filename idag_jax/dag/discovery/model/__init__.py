"""The statistical model: variables, their regressions, and the score of a parent set."""
