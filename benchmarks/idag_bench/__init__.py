"""The `idag` command, and `load_run`, which opens what it trained."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from idag_bench.runs.trained_model import TrainedModel

__all__ = ["load_run"]


def load_run(path: str | Path) -> "TrainedModel":
    """The selected model of a run folder. It needs neither the training data nor a network."""
    from idag_bench.runs.trained_model import open_run  # JAX would slow `idag --help` down.

    return open_run(path)
