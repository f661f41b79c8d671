"""Orbax checkpoints: `FOLDER/STEP` holds a state and the selection made up to that step.

A checkpoint is a flat dictionary from a leaf's path, such as `params.graph.positive`, to its array.
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from idag_jax.core.contract import State
from idag_jax.core.optimizer import injected
from idag_jax.training import buckets, hosts, leases

FORMAT_VERSION = 3

T = TypeVar("T")

# Notes only inform reports. An orientation of zeros has no child and looks for none.
_ZERO_IF_ABSENT = ("extra.notes.", "extra.orientation.")
_LEFTOVERS = ("*.discarded", "*.orbax-checkpoint-tmp*")


class CheckpointError(ValueError):
    """Raised for a checkpoint that cannot be used."""


class DamagedCheckpointError(CheckpointError):
    """Raised for a checkpoint whose files changed after they were written."""


class Selection(NamedTuple):
    """Holds the best validation score so far, and the step that reached it."""

    step: int = -1
    score: float = -np.inf


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _checksum(contents: dict[str, Any]) -> int:
    """Computes a checksum, since Orbax notices a short file but not a changed byte."""
    checksum = 0
    for name in sorted(contents.keys() - {"checksum"}):
        checksum = zlib.crc32(np.asarray(contents[name]).tobytes(), checksum)
    return checksum


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def _orbax() -> Any:
    import orbax.checkpoint  # Slow to import, and many programs never save.

    return orbax.checkpoint


def _is_read_error(error: BaseException | None) -> bool:
    """Tests whether an error is a failure to read, which does not mean damaged files."""
    if error is None:
        return False
    if isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError):
        return True
    in_tensorstore = re.search(r"os_error_code='(?!2'|ENOENT')", str(error))
    return bool(in_tensorstore) or _is_read_error(error.__cause__ or error.__context__)


def _load(path: Path) -> dict[str, Any]:
    """Reads a checkpoint and checks that it is whole."""
    from etils import epath

    ocp = _orbax()
    handler = ocp.PyTreeCheckpointHandler()  # A Checkpointer would wait for a host that failed.
    try:
        names = handler.metadata(epath.Path(path)).tree
        as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        saved = handler.restore(
            epath.Path(path), args=ocp.args.PyTreeRestore(restore_args=as_numpy)
        )
        version = saved["format_version"]
    except Exception as error:  # Orbax raises a bare Exception for a damaged file.
        if _is_read_error(error):
            raise CheckpointError(
                f"The checkpoint {path} could not be read, and is left as it is: {_cause(error)}"
            ) from error
        raise DamagedCheckpointError(
            f"The checkpoint {path} is damaged: {_cause(error)}"
        ) from error
    if version > FORMAT_VERSION:
        raise CheckpointError(f"The checkpoint {path} needs a newer release of idag-jax.")
    if version > 1 and saved.get("checksum") != _checksum(saved):
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: its checksum differs.")
    return saved if version > 2 else _from_version_2(saved)


def _from_version_2(saved: dict[str, Any]) -> dict[str, Any]:
    """`idag-drift` kept its corrected head beside the trained one, and corrected it anew later."""
    if saved.get("extra.feature_directions", 0) > 0:
        for part in ("kernel", "bias"):
            saved[f"params.classifier.{part}"] = saved[f"extra.stable_head.{part}"]
        if "model_state.drift.cleaning.matrix" not in saved:
            saved["extra.orientation.passes_left"] = np.array(2, np.int32)
    return saved


def _store(path: Path, contents: dict[str, Any]) -> None:
    """Writes a checkpoint from this process alone."""
    ocp = _orbax()
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    ocp.Checkpointer(handler, multiprocessing_options=alone).save(
        path, contents | {"checksum": _checksum(contents)}
    )


# Not Orbax's CheckpointManager: it would move each state from STEP to STEP/default.
class Checkpoints:
    """Manages a folder of checkpoints. A save is atomic, and completes before any deletion."""

    def __init__(self, folder: str | Path) -> None:
        if url := re.match(r"([A-Za-z][\w+.-]+):[/\\]", str(folder)):
            raise CheckpointError(
                f"{url[1]}:// starts a URL, which cannot be used. Give a local or mounted path."
            )
        self.folder = Path(folder).resolve()
        self._opened: dict[int, dict[str, Any]] = {}
        self._saving: Future[None] | None = None

    @property
    def averages(self) -> "Checkpoints":
        """The model of averaged weights, written at the end of training."""
        return Checkpoints(self.folder / "average")

    def steps(self) -> list[int]:
        try:  # Not `glob`, which takes a folder that it cannot read for an empty one.
            return sorted(int(path.name) for path in self.folder.iterdir() if path.name.isdecimal())
        except FileNotFoundError:
            return []

    def save(
        self,
        state: State,
        selection: Selection,
        keep: Iterable[int] | None = None,
        domains: tuple[int | str, ...] | None = None,
    ) -> None:
        """Copies the state to the host. The first process then writes it in the background.

        With `keep`, that then deletes all checkpoints but this one and those steps. `domains` are
        the values of the flat batches' `domain` column, in the order of the domain axis.
        """
        hosts.from_all_or_raise(self.wait)
        if not hosts.is_first():
            return
        step, leaves = int(state.step), jax.tree.leaves_with_path(state)
        arrays = {_name(at): leaf for at, leaf in leaves if leaf.size}  # Orbax refuses empties.
        contents = jax.tree.map(np.array, jax.device_get(arrays)) | {
            "format_version": FORMAT_VERSION,
            "selection.step": int(selection.step),
            "selection.score": float(selection.score),
        }
        if domains:
            contents["domains"] = np.frombuffer(json.dumps(domains).encode(), np.uint8)
        writer = ThreadPoolExecutor(1)
        kept = None if keep is None else {step, *keep}
        self._saving = writer.submit(self._write, self.folder / str(step), contents, kept)
        writer.shutdown(wait=False)

    def wait(self) -> None:
        """Returns once the latest save is complete, or raises why it is not."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _write(self, path: Path, contents: dict[str, Any], keep: set[int] | None) -> None:
        leases.check(path)
        try:
            _store(path, contents)
        except (OSError, ValueError) as error:  # A full disk is a ValueError to TensorStore.
            self._sweep_up()
            cause = "The disk is full." if "RESOURCE_EXHAUSTED" in str(error) else _cause(error)
            raise CheckpointError(
                f"{path} could not be saved; earlier checkpoints are intact. {cause}"
            ) from error
        if keep:
            self._rename(lambda step: step not in keep, "discarded")
            self._sweep_up()
        buckets.upload(self.folder)

    def save_alone(self, state: State) -> None:
        """Saves a checkpoint, and deletes all others once it is complete."""
        step = int(state.step)

        def is_saved() -> bool:
            try:
                return step in self.steps() and bool(self._read(step))
            except DamagedCheckpointError:
                return False

        hosts.from_all(None)  # The first may still have been writing.
        if not self._agreed(is_saved):
            self._set_aside_after(step - 1)
            self.save(state, Selection(), keep=())
            self.wait()

    def _sweep_up(self) -> None:
        leases.check(self.folder)
        for pattern in _LEFTOVERS:
            for path in self.folder.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)

    def _rename(self, chosen: Callable[[int], bool], suffix: str) -> None:
        """Renames the chosen checkpoints. That is atomic, so a kill leaves none half deleted."""
        is_own = hosts.is_first() or buckets.is_copy(self.folder)
        for step in filter(chosen, self.steps()) if is_own else ():
            leases.check(self.folder)
            shutil.rmtree(self.folder / f"{step}.{suffix}", ignore_errors=True)
            (self.folder / str(step)).rename(self.folder / f"{step}.{suffix}")

    def _agreed(self, decide: Callable[[], T], key: Callable[[T], object] = bool) -> T:
        """Returns what every host decides. If one fails or differs, all stop before any change."""
        first, *others = hosts.from_all_or_raise(decide)
        if any(key(other) != key(first) for other in others):
            raise CheckpointError(
                f"The hosts read different checkpoints in {self.folder}, so it is left as it is. "
                "Check their file systems, and try again."
            )
        return first

    def _read(self, step: int) -> dict[str, Any]:
        """Reads a checkpoint's contents, and keeps them in memory until `forget`."""
        if step not in self._opened:
            try:
                self._opened[step] = _load(self.folder / str(step))
            except CheckpointError:  # A transient fault can look just like damage.
                self._opened[step] = _load(self.folder / str(step))
        return self._opened[step]

    def forget(self) -> None:
        """Frees the memory of what has been read."""
        self._opened.clear()

    def selection(self, step: int) -> Selection:
        saved = self._read(step)
        return Selection(int(saved["selection.step"]), float(saved["selection.score"]))

    def domains(self, step: int) -> tuple[int | str, ...] | None:
        """Returns the domains that were saved with a checkpoint, if it was fed flat batches."""
        saved = self._read(step).get("domains")
        return None if saved is None else tuple(json.loads(saved.tobytes()))

    def last_usable(self) -> tuple[int | None, list[str]]:
        """Returns the latest usable step, and what is wrong with any later ones.

        A step is usable if its checkpoint and the one that it selects are both intact.
        """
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
        """Returns the last step that all hosts can use. It sets damaged ones aside and warns."""
        if not (buckets.is_copy(self.folder) or hosts.share(self.folder)):
            raise CheckpointError(f"{self.folder} is not a folder that all the hosts share.")
        step, problems = self._agreed(self.last_usable, key=lambda found: (found[0], len(found[1])))
        if step is not None and problems:
            warn(problems[0])
            self._set_aside_after(step)
        return step

    def _set_aside_after(self, step: int) -> None:
        """Frees later steps to be saved again. Their files stay, as `STEP.damaged`."""
        hosts.from_all_or_raise(lambda: self._rename(lambda later: later > step, "damaged"))

    def restore(self, step: int, like: State) -> State:
        """Reads the leaves that `like` has from the checkpoint at `step`, as NumPy arrays."""
        # Not every release kept the numbers of a nested optimiser in `hyper`.
        saved = {f"hyper.{name}": np.asarray(v) for name, v in injected(like.opt_state).items()}
        saved |= self._read(step)

        def leaf_at(path: Any, leaf: Any) -> Any:
            optional = not leaf.size or _name(path).startswith(_ZERO_IF_ABSENT)
            value = saved.get(_name(path), np.zeros(leaf.shape, leaf.dtype) if optional else None)
            # An empty leaf stands for one whose size only solving decides, such as a forest's.
            if not isinstance(value, np.ndarray) or (leaf.size and value.shape != leaf.shape):
                raise CheckpointError(
                    f"The checkpoint {self.folder / str(step)} belongs to another model: "
                    f"it has no {_name(path)} of shape {leaf.shape}."
                )
            return value

        return jax.tree.map_with_path(leaf_at, like)
