"""The methods, one to a file, each with its config and its `AlgorithmSpec`."""
