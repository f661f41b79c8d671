"""The `idag` command: configs, runs and benchmarks."""
