"""The `idag` command and its Python functions: train, sweep, report, and open what was trained."""

from idag_bench.api import load_run, report, sweep, train

__all__ = ["load_run", "report", "sweep", "train"]
