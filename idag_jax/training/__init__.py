"""The training loop, with its sharding, checkpoints, weight averaging and scores."""
