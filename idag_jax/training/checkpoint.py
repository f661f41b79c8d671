"""Orbax checkpoints: `FOLDER/STEP` holds a state and the selection made up to that step.

A checkpoint is a flat dictionary from a leaf's path, such as `params.graph.positive`, to its array.
"""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from idag_jax.training.contract import State

FORMAT_VERSION = 1


class CheckpointError(ValueError):
    """A checkpoint that cannot be used."""


class Selection(NamedTuple):
    """The best validation score so far, and when it was reached."""

    step: int = -1
    score: float = -np.inf


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _leaves(state: State) -> dict[str, Any]:
    """Empty arrays are left out, because Orbax refuses them."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state) if leaf.size}


def _header(selection: Selection) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "selection.step": int(selection.step),
        "selection.score": float(selection.score),
    }


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow to import, and many programs never save.

    return ocp.Checkpointer(ocp.StandardCheckpointHandler())


class Checkpoints:
    """A folder of checkpoints. A save is atomic, and nothing is deleted until it is complete."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, state: State, selection: Selection) -> None:
        path = self.folder / str(int(state.step))
        _checkpointer().save(path, _leaves(state) | _header(selection), force=True)

    def keep_last_two_and(self, *selected: int) -> None:
        for step in set(self.steps()[:-2]) - set(selected):
            shutil.rmtree(self.folder / str(step))

    def restore(self, step: int, like: State) -> tuple[State, Selection]:
        """The state saved at `step`, placed as `like` is, on however many devices."""
        path = self.folder / str(step)
        try:
            saved = _checkpointer().restore(path, _leaves(like) | _header(Selection()))
        except Exception as error:  # Orbax raises a bare Exception for a damaged file.
            cause = str(error).partition("\n")[0][:300]
            raise CheckpointError(
                f"The checkpoint {path} is damaged, or belongs to another model: {cause}"
            ) from error
        if saved["format_version"] > FORMAT_VERSION:
            raise CheckpointError(f"The checkpoint {path} needs a newer release of idag-jax.")
        for name, leaf in _leaves(like).items():
            if saved[name].shape != leaf.shape:
                raise CheckpointError(
                    f"The checkpoint {path} belongs to another model: "
                    f"its {name} has shape {saved[name].shape}, not {leaf.shape}."
                )
        state = jax.tree.map_with_path(lambda path, leaf: saved.get(_name(path), leaf), like)
        return state, Selection(saved["selection.step"], saved["selection.score"])
