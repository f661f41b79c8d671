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


def _orbax() -> Any:
    import orbax.checkpoint  # Slow to import, and many programs never save.

    return orbax.checkpoint


class Checkpoints:
    """A folder of checkpoints. A save is atomic, and nothing is deleted until it is complete."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, state: State, selection: Selection) -> None:
        path = self.folder / str(int(state.step))
        _orbax().PyTreeCheckpointer().save(path, _leaves(state) | _header(selection), force=True)

    def keep_last_two_and(self, *selected: int) -> None:
        for step in set(self.steps()[:-2]) - set(selected):
            shutil.rmtree(self.folder / str(step))

    def _read(self, step: int, wanted: dict[str, Any]) -> dict[str, Any]:
        ocp, path = _orbax(), self.folder / str(step)
        wanted = dict.fromkeys([*wanted, *_header(Selection())], 0)
        as_numpy = dict.fromkeys(wanted, ocp.RestoreArgs(restore_type=np.ndarray))
        try:
            arguments = ocp.args.PyTreeRestore(wanted, restore_args=as_numpy, partial_restore=True)
            saved = ocp.PyTreeCheckpointer().restore(path, args=arguments)
        except Exception as error:  # Orbax raises a bare Exception for a damaged file.
            cause = str(error).partition("\n")[0][:300]
            raise CheckpointError(f"The checkpoint {path} is damaged: {cause}") from error
        if saved["format_version"] > FORMAT_VERSION:
            raise CheckpointError(f"The checkpoint {path} needs a newer release of idag-jax.")
        return saved

    def selection(self, step: int) -> Selection:
        saved = self._read(step, {})
        return Selection(int(saved["selection.step"]), float(saved["selection.score"]))

    def restore(self, step: int, like: State) -> State:
        """The leaves that `like` has, from the checkpoint at `step`, as NumPy arrays."""
        saved = self._read(step, _leaves(like))

        def leaf_at(path: Any, leaf: Any) -> Any:
            value = saved[_name(path)] if leaf.size else np.zeros(leaf.shape, leaf.dtype)
            if not isinstance(value, np.ndarray) or value.shape != leaf.shape:
                raise CheckpointError(
                    f"The checkpoint {self.folder / str(step)} belongs to another model: "
                    f"it has no {_name(path)} of shape {leaf.shape}."
                )
            return value

        return jax.tree.map_with_path(leaf_at, like)
