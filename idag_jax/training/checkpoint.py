"""Orbax checkpoints: `FOLDER/STEP` holds a state and the selection made up to that step.

A checkpoint is a flat dictionary from a leaf's path, such as `params.graph.positive`, to its array.
"""

import contextlib
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from idag_jax.training import hosts
from idag_jax.training.contract import State

FORMAT_VERSION = 2

_LEFTOVERS = ("*.discarded", "*.orbax-checkpoint-tmp*")


class CheckpointError(ValueError):
    """A checkpoint that cannot be used."""


class DamagedCheckpointError(CheckpointError):
    """One whose files are not as they were written."""


class Selection(NamedTuple):
    """The best validation score so far, and when it was reached."""

    step: int = -1
    score: float = -np.inf


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _checksum(contents: dict[str, Any]) -> int:
    """Orbax notices a short or missing file, but not a changed byte of an array."""
    checksum = 0
    for name in sorted(contents.keys() - {"checksum"}):
        checksum = zlib.crc32(np.asarray(contents[name]).tobytes(), checksum)
    return checksum


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def _orbax() -> Any:
    import orbax.checkpoint  # Slow to import, and many programs never save.

    return orbax.checkpoint


class Checkpoints:
    """A folder of checkpoints. A save is atomic, and nothing is deleted until it is complete."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()

    @property
    def averages(self) -> "Checkpoints":
        """SWAD's model at the end of training."""
        return Checkpoints(self.folder / "average")

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, state: State, selection: Selection) -> None:
        """Empty arrays are left out, because Orbax refuses them."""
        path = self.folder / str(int(state.step))
        contents = {_name(at): leaf for at, leaf in jax.tree.leaves_with_path(state) if leaf.size}
        contents |= {
            "format_version": FORMAT_VERSION,
            "selection.step": int(selection.step),
            "selection.score": float(selection.score),
        }
        try:
            _orbax().PyTreeCheckpointer().save(path, contents | {"checksum": _checksum(contents)})
        except (OSError, ValueError) as error:  # A full disk is a ValueError to TensorStore.
            self._sweep_up()
            cause = "The disk is full." if "RESOURCE_EXHAUSTED" in str(error) else _cause(error)
            raise CheckpointError(
                f"{path} could not be saved; earlier checkpoints are intact. {cause}"
            ) from error

    def save_alone(self, state: State) -> None:
        """In place of all others, which go only once this one is whole."""
        step = int(state.step)
        if step in self.steps():
            with contextlib.suppress(DamagedCheckpointError):
                self._read(step)
                return
        self._set_aside_after(step - 1)
        self.save(state, Selection())
        self.keep_only(step)

    def _sweep_up(self) -> None:
        for pattern in _LEFTOVERS if hosts.is_first() else ():
            for path in self.folder.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)

    def _rename(self, steps: set[int], suffix: str) -> None:
        """Renaming is atomic, so a kill never leaves half of a checkpoint under its number."""
        hosts.from_all(None)
        for step in steps if hosts.is_first() else ():
            shutil.rmtree(self.folder / f"{step}.{suffix}", ignore_errors=True)
            (self.folder / str(step)).rename(self.folder / f"{step}.{suffix}")
        hosts.from_all(None)

    def keep_only(self, *steps: int) -> None:
        self._rename(set(self.steps()) - set(steps), "discarded")
        self._sweep_up()

    def _read(self, step: int) -> dict[str, Any]:
        ocp, path = _orbax(), self.folder / str(step)
        try:
            names = ocp.PyTreeCheckpointer().metadata(path).item_metadata.tree
            as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            saved = ocp.PyTreeCheckpointer().restore(path, restore_args=as_numpy)
            version = saved["format_version"]
        except Exception as error:  # Orbax raises a bare Exception for a damaged file.
            raise DamagedCheckpointError(
                f"The checkpoint {path} is damaged: {_cause(error)}"
            ) from error
        if version > FORMAT_VERSION:
            raise CheckpointError(f"The checkpoint {path} needs a newer release of idag-jax.")
        if version > 1 and saved.get("checksum") != _checksum(saved):
            raise DamagedCheckpointError(f"The checkpoint {path} is damaged: its checksum differs.")
        return saved

    def selection(self, step: int) -> Selection:
        saved = self._read(step)
        return Selection(int(saved["selection.step"]), float(saved["selection.score"]))

    def last_usable(self) -> tuple[int | None, list[str]]:
        """The latest step that is whole, as is the one that it selects; and what is wrong after."""
        problems: list[DamagedCheckpointError] = []
        for step in reversed(self.steps()):
            try:
                if (selected := self.selection(step).step) not in (step, -1):
                    self._read(selected)
                return step, [f"{problem}\nUsing step {step}." for problem in problems[:1]]
            except DamagedCheckpointError as error:
                problems.append(error)
        if problems:
            raise CheckpointError(f"{problems[0]}\nNone in {self.folder} is usable.")
        return None, []

    def step_to_resume(self, warn: Callable[[str], object]) -> int | None:
        """The last usable one. Damaged later ones are set aside, aloud."""
        step, problems = self.last_usable()
        if step is not None and problems:
            warn(problems[0])
            self._set_aside_after(step)
        return step

    def _set_aside_after(self, step: int) -> None:
        """Frees later steps to be saved again. Their files stay, as `STEP.damaged`."""
        self._rename({later for later in self.steps() if later > step}, "damaged")

    def restore(self, step: int, like: State) -> State:
        """The leaves that `like` has, from the checkpoint at `step`, as NumPy arrays."""
        saved = self._read(step)

        def leaf_at(path: Any, leaf: Any) -> Any:
            value = saved.get(_name(path)) if leaf.size else np.zeros(leaf.shape, leaf.dtype)
            if not isinstance(value, np.ndarray) or value.shape != leaf.shape:
                raise CheckpointError(
                    f"The checkpoint {self.folder / str(step)} belongs to another model: "
                    f"it has no {_name(path)} of shape {leaf.shape}."
                )
            return value

        return jax.tree.map_with_path(leaf_at, like)
