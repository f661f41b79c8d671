"""The baselines, one to a file. Each has a `SPEC`, which the command's registry lists by name."""
