"""Orbax checkpoints: `FOLDER/STEP` holds a state and the best validation result up to that step.

A checkpoint is a flat dictionary from a leaf's path, such as `params.graph.positive`, to its array.
Orbax's `CheckpointManager` writes and deletes them. Choosing the one to resume from is done here,
because the manager takes a damaged checkpoint for a sound one.
"""

import json
import re
import shutil
import uuid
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
Contents = dict[str, Any]

# Older checkpoints lack these. Notes only inform reports, and a zero orientation seeks no child.
_ZERO_IF_ABSENT = ("extra.notes.", "extra.orientation.", "valley.earlier.", "hyper.discriminator_")


class CheckpointError(ValueError):
    """Raised for a checkpoint that cannot be used."""


class DamagedCheckpointError(CheckpointError):
    """Raised for a checkpoint whose files changed after they were written."""


class Selection(NamedTuple):
    """Holds the best validation score so far, and the step that reached it."""

    step: int = -1
    score: float = -np.inf


def _leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _checksum(contents: Contents) -> int:
    """Computes a CRC-32 of the values, since Orbax notices a short file but not a changed byte."""
    checksum = 0
    for name in sorted(contents.keys() - {"checksum"}):
        checksum = zlib.crc32(hosts.to_numpy(contents[name]).tobytes(), checksum)
    return checksum


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def _is_read_error(error: BaseException | None) -> bool:
    """Tests whether an error comes from the file system or memory, and not from damaged files."""
    if error is None:
        return False
    if isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError):
        return True
    in_tensorstore = re.search(r"os_error_code='(?!2'|ENOENT')", str(error))
    return bool(in_tensorstore) or _is_read_error(error.__cause__ or error.__context__)


def _load(path: Path) -> Contents:
    """Reads a checkpoint of any format version, and checks that it is intact."""
    import orbax.checkpoint as ocp  # Slow to import, and many programs use no checkpoint.
    from etils import epath

    handler = ocp.PyTreeCheckpointHandler()  # A Checkpointer would wait for a host that failed.
    try:  # Versions 1 and 2 have no folder `default`.
        tree = epath.Path(path / "default" if (path / "default").exists() else path)
        names = handler.metadata(tree).tree
        as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        saved = handler.restore(tree, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
        version = saved["format_version"]
    except Exception as error:  # Orbax raises a bare Exception for a damaged file.
        cause = _first_line(error)
        if _is_read_error(error):
            raise CheckpointError(
                f"The checkpoint {path} could not be read, and is left as it is: {cause}"
            ) from error
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: {cause}") from error
    if version > FORMAT_VERSION:
        raise CheckpointError(f"The checkpoint {path} needs a newer release of idag-jax.")
    if version > 1 and saved.get("checksum") != _checksum(saved):
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: its checksum differs.")
    if version < 3 and saved.get("extra.feature_directions", 0) > 0:
        # `idag-drift` kept its corrected head beside the trained one, and corrected it again later.
        for part in ("kernel", "bias"):
            saved[f"params.classifier.{part}"] = saved[f"extra.stable_head.{part}"]
        if "model_state.drift.cleaning.matrix" not in saved:
            saved["extra.orientation.passes_left"] = np.array(2, np.int32)
    return saved


class Checkpoints:
    """Manages a folder of checkpoints. A save is atomic, and completes before any deletion."""

    def __init__(self, folder: str | Path) -> None:
        if url := re.match(r"([A-Za-z][\w+.-]+):[/\\]", str(folder)):
            raise CheckpointError(
                f"{url[1]}:// starts a URL, which cannot be used. Give a local or mounted path."
            )
        self.folder = Path(folder).resolve()
        self._cache: dict[int, Contents] = {}
        self._saving: Future[None] | None = None

    @property
    def averages(self) -> "Checkpoints":
        """The subfolder for the model with averaged weights, which is saved when training ends."""
        return Checkpoints(self.folder / "average")

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, intact or not, in ascending order."""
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
        """Copies the state, and writes the copy in the background. Every process must call it.

        If the state is sharded across hosts that share the folder, each writes its own shards.
        Otherwise the first host writes it all.

        Args:
            state: What to save, under its step. The caller may donate it once this returns.
            selection: The best validation result so far.
            keep: If given, all checkpoints but these steps and the new one are then deleted.
            domains: The values of the flat batches' `domain`, in the order of the domain axis.
        """
        hosts.run_on_all(self.wait)
        hosts.run_on_all(lambda: leases.check(self.folder))
        step, leaves = int(state.step), jax.tree.leaves_with_path(state)
        arrays = {_leaf_name(at): leaf for at, leaf in leaves if leaf.size}  # Orbax needs a size.
        sharded = {name for name, leaf in arrays.items() if hosts.is_sharded(leaf)}
        if not (sharded or hosts.is_first()):
            return
        writers = range(
            jax.process_count() if sharded and not buckets.is_local_copy(self.folder) else 1
        )
        on_devices = sharded if len(writers) > 1 else set()
        contents = {
            name: (leaf if name in on_devices else hosts.to_numpy(leaf)).copy()
            for name, leaf in arrays.items()
        } | {
            "format_version": FORMAT_VERSION,
            "selection.step": int(selection.step),
            "selection.score": float(selection.score),
        }
        if domains:
            contents["domains"] = np.frombuffer(json.dumps(domains).encode(), np.uint8)
        contents["checksum"] = _checksum(contents)
        barrier = hosts.all_gather(uuid.uuid4().hex)[0] if on_devices else None
        if jax.process_index() in writers:
            thread = ThreadPoolExecutor(1)
            self._saving = thread.submit(self._write, step, contents, keep, set(writers), barrier)
            thread.shutdown(wait=False)

    def _write(
        self,
        step: int,
        contents: Contents,
        keep: Iterable[int] | None,
        writers: set[int],
        barrier: str | None,
    ) -> None:
        """Has Orbax write a checkpoint and delete those not kept, and then uploads the folder.

        It runs in a thread of ours, as Orbax's asynchronous mode has no hook for the upload.
        """
        import orbax.checkpoint as ocp

        kept = [step, *(self.steps() if keep is None else keep)]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.CustomSteps(kept),
            todelete_subdir="steps.discarded",  # A rename, so a kill leaves none half deleted.
            enable_async_checkpointing=False,
            lightweight_initialize=True,
            create=False,
            # Given the processes, Orbax waits for them without using the devices, which are busy.
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                active_processes=writers, barrier_sync_key_prefix=barrier
            ),
        )
        try:
            with ocp.CheckpointManager(self.folder, options=options) as manager:
                manager.save(step, args=ocp.args.PyTreeSave(contents), force=True)
        except (OSError, ValueError, jax.errors.JaxRuntimeError) as error:
            is_full = "RESOURCE_EXHAUSTED" in str(error)  # A ValueError, from TensorStore.
            raise CheckpointError(
                f"{self.folder / str(step)} could not be saved; earlier checkpoints are intact. "
                + ("The disk is full." if is_full else _first_line(error))
            ) from error
        finally:
            leases.check(self.folder)
            for pattern in ("*.discarded", "*.orbax-checkpoint-tmp*") if hosts.is_first() else ():
                for leftover in self.folder.glob(pattern):
                    shutil.rmtree(leftover, ignore_errors=True)
        buckets.upload(self.folder)

    def wait(self) -> None:
        """Waits for the latest save, and raises its error if it failed."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def save_as_only(self, state: State) -> None:
        """Saves a state as the folder's only checkpoint, unless its step is already saved."""
        step = int(state.step)

        def is_saved() -> bool:
            try:
                return step in self.steps() and bool(self._read(step))
            except DamagedCheckpointError:
                return False

        hosts.all_gather(None)  # The first host may still have been writing.
        if not self._agreed(is_saved):
            self._set_aside_after(step - 1)
            self.save(state, Selection(), keep=())
            self.wait()

    def _agreed(self, decide: Callable[[], T], key: Callable[[T], object] = bool) -> T:
        """Returns the result of `decide`. If it fails or differs on any host, all of them raise."""
        first, *others = hosts.gather_results(decide)
        if any(key(other) != key(first) for other in others):
            raise CheckpointError(
                f"The hosts read different checkpoints in {self.folder}, so it is left as it is. "
                "Check their file systems, and try again."
            )
        return first

    def _read(self, step: int) -> Contents:
        """Reads a checkpoint's contents, and caches them until `clear_cache`."""
        if step not in self._cache:
            try:
                self._cache[step] = _load(self.folder / str(step))
            except CheckpointError:  # A transient fault can look just like damage.
                self._cache[step] = _load(self.folder / str(step))
        return self._cache[step]

    def clear_cache(self) -> None:
        """Frees the cached contents of the checkpoints that have been read."""
        self._cache.clear()

    def selection(self, step: int) -> Selection:
        """Returns the best validation result up to the checkpoint at `step`."""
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
        """Returns the last step that all hosts can use. Warns of later ones, and renames them."""
        if not (buckets.is_local_copy(self.folder) or hosts.is_shared_folder(self.folder)):
            raise CheckpointError(f"{self.folder} is not a folder that all the hosts share.")
        step, problems = self._agreed(self.last_usable, key=lambda last: (last[0], len(last[1])))
        if step is not None and problems:
            warn(problems[0])
            self._set_aside_after(step)
        return step

    def _set_aside_after(self, step: int) -> None:
        """Renames later checkpoints to `STEP.damaged`, so that their steps can be saved again."""
        may_rename = hosts.is_first() or buckets.is_local_copy(self.folder)

        def rename() -> None:
            for later in (saved for saved in self.steps() if may_rename and saved > step):
                leases.check(self.folder)
                shutil.rmtree(self.folder / f"{later}.damaged", ignore_errors=True)
                (self.folder / str(later)).rename(self.folder / f"{later}.damaged")

        hosts.run_on_all(rename)

    def restore(self, step: int, like: State) -> State:
        """Reads the leaves that `like` has from the checkpoint at `step`, as NumPy arrays."""
        # Not every release stored a nested optimiser's hyperparameters in `hyper`.
        saved = {f"hyper.{name}": np.asarray(v) for name, v in injected(like.opt_state).items()}
        saved |= self._read(step)

        def leaf_at(path: Any, leaf: Any) -> Any:
            name = _leaf_name(path)
            optional = not leaf.size or name.startswith(_ZERO_IF_ABSENT)
            value = saved.get(name, np.zeros(leaf.shape, leaf.dtype) if optional else None)
            # An empty leaf takes any shape, since the size of a forest depends on its data.
            if not isinstance(value, np.ndarray) or (leaf.size and value.shape != leaf.shape):
                raise CheckpointError(
                    f"The checkpoint {self.folder / str(step)} belongs to another model: "
                    f"it has no {name} of shape {leaf.shape}."
                )
            return value

        return jax.tree.map_with_path(leaf_at, like)
