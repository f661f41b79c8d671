"""The files of a run. docs/formats.md describes them."""

import contextlib
import functools
import json
import platform
import shutil
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from idag_bench.output.console import say
from idag_bench.output.destinations import RUN, check_file, check_folder, starts_with
from idag_bench.output.files import replace_non_finite, write_json, write_text
from idag_bench.runs.resuming import FORMAT_VERSION, read_description
from idag_bench.runs.tensorboard import Events
from idag_bench.settings.components import RunConfig, components_of
from idag_bench.settings.config import RunSettings
from idag_bench.settings.optimizers import differ_only_in_digest
from idag_bench.settings.parsing import build_config, differences, flatten, setting_types
from idag_bench.settings.plugins import ChangedPluginError, Plugin, find_stored_plugin
from idag_data.errors import InputError
from idag_data.tables.novelty import Profile
from idag_data.versioned import read_versioned
from idag_jax import State
from idag_jax.training import hosts, leases
from idag_jax.training.checkpoint import Checkpoints

_MAY_CHANGE = {
    *("data", "data_dir"),  # The fingerprints are compared instead.
    "steps",
    "checkpoint_every",
    "log_every",
    "track_test",
    "tensorboard",
    "skip_unreadable",
    *("shard_state", "remat", "micro_batches"),  # So that a run can move to a smaller card.
}
_FINGERPRINTS = {
    "data_fingerprint": "on other data: its examples or labels have changed",
    "views_fingerprint": "with other views: their names or their pictures have changed",
}


@functools.cache
def versions() -> dict[str, str]:
    libraries = ("idag-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    return {"python": platform.python_version(), **{n: metadata.version(n) for n in libraries}}


class RunFolder:
    """Reads and writes one run. Of several processes, only the first writes."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.weights = self.path / "backbone.safetensors"
        self.findings, self.page = self.path / "fit.json", self.path / "report.html"
        self._config = self.path / "config.json"
        self._metrics = self.path / "metrics.jsonl"
        self._result = self.path / "result.json"
        self._profile = self.path / "sites.json"
        self._events: Events | None = None

    def description(self) -> dict[str, Any]:
        """Returns the contents of `config.json`."""
        if not self._config.exists() and Checkpoints(self.path).steps():
            raise InputError(
                f"{self.path} holds the checkpoints of `idag_jax.fit`, which do not say what model "
                "they belong to. Give it to `fit` as checkpoint_dir, with the same algorithm, "
                "batches and steps: that trains no further, and returns the states."
            )
        return read_description(self._config)

    def settings(self) -> RunSettings:
        """Returns the stored settings whose keys have no dot. Reading them needs no plug-in."""
        stored = self.description()["config"]
        return build_config(
            {k: stored[k] for k in stored.keys() & setting_types(RunSettings)}, RunSettings
        )

    def config(self, named: Sequence[Any] = ()) -> RunConfig:
        """Returns the stored config. Any plug-ins are found among the `named` files and objects."""
        described = self.description()

        def load(reference: str, kind: str) -> Plugin:
            if not (record := described.get("plugins", {}).get(kind)):
                raise InputError(f"The run {self.path} has an unknown {kind}, {reference!r}.")
            plugin = find_stored_plugin(record, reference, kind, named, self.path)
            if plugin.digest and record["digest"] not in (None, plugin.digest):
                raise ChangedPluginError(
                    f"The file of {plugin.name} has changed since training, so these weights may "
                    "no longer predict what they did. Give the file as it was, or train again. If "
                    f"the change cannot alter predictions, set its digest in {self._config} to "
                    f"{plugin.digest}."
                )
            return plugin

        stored = flatten(described["config"])
        return components_of(stored, load, views=False).configured(stored)

    def changes(self, config: RunConfig, *free: str) -> str:
        """Describes the changes to the stored settings and plug-ins that would alter the run."""
        described = self.description()
        saved = config.components.configured(flatten(described["config"])).tables()
        wanted = config.tables()
        for role, plugin in config.components.plugins.items():  # It may move, but not change.
            if before := described.get("plugins", {}).get(role):
                if before["name"] == plugin.name and before["digest"] != plugin.digest:
                    return f"the file of the {role.partition(' ')[0]} {plugin.name} has changed"
                saved[role], wanted[role] = before["name"], plugin.name
        used, now = described.get("versions", {}), versions()
        is_upgraded = any(used.get(name) != now[name] for name in ("python", "optax", "jax"))
        if is_upgraded and differ_only_in_digest(saved["optimizer"], wanted["optimizer"]):
            say("Warning: the libraries have changed, so the optimiser's numbers are not checked.")
            free = (*free, "optimizer")
        return differences(flatten(saved), flatten(wanted), {*_MAY_CHANGE, *free})

    def check_destination(self, config: RunConfig, data: Sequence[Path]) -> None:
        """Refuses a folder in which the run would replace or delete a file that is not its own."""
        names = [file.name for file in (self._profile, self.findings)]
        names += ["tensorboard"] * config.tensorboard
        names += ["graph.csv", "graph.png"] * bool(config.components.algorithm.graph)
        check_folder(self.path, "train", RUN, names, data)
        if config.components.algorithm.graph:
            header = b"feature,mask,to_label,from_label"
            check_file(self.path / "graph.csv", "train", lambda path: starts_with(path, header))

    def is_finished(self) -> bool:
        """Tests whether the run has a result for its present number of steps."""
        described, result = self.description(), self.result()
        steps = described["config"]["steps"]
        return bool(result and ("diwa" in described or result["last"]["step"] == steps))

    def plugin_check(self) -> dict[str, Any] | None:
        """Returns the finished model's stored outputs on a few fixed rows, if it has a plug-in."""
        return (self.result() or {}).get("plugin_check") if self.is_finished() else None

    def check_finished(self) -> None:
        if not self.is_finished():
            steps = self.description()["config"]["steps"]
            reached = max(self.checkpoints.steps(), default=0)
            raise InputError(
                f"The run {self.path} has not finished: it is at step {reached:,} of {steps:,}. "
                "Repeat its command."
            )

    def check_resumable(self, config: RunConfig, facts: dict[str, Any]) -> int:
        """Returns the step to go on from, and refuses a folder that holds another run.

        The data may have moved, but not changed.
        """
        run_files = (
            self._config,
            self._metrics,
            self._result,
            self.weights,
            self.checkpoints.folder,
        )
        if not any(path.exists() for path in run_files):
            return 0
        described = self.description()
        if "diwa" in described:
            raise InputError(
                f"{self.path} holds an average of a sweep's draws, which cannot train further. "
                "Choose another --out."
            )
        if not self.checkpoints.steps():
            return 0
        if changes := self.changes(config, "views"):
            raise InputError(
                f"{self.path} holds a run with other settings: {changes}. "
                "Repeat those to resume it, or choose another --out."
            )
        for key, difference in _FINGERPRINTS.items():
            if facts[key] != described.get(key):
                raise InputError(f"{self.path} holds a run {difference}. Choose another --out.")
        step = usable_step(self.checkpoints)
        if step > config.steps:
            raise InputError(f"{self.path} has reached step {step}, past --steps {config.steps}.")
        return step

    def begin(self, config: RunConfig, facts: dict[str, Any], step: int) -> None:
        """Writes `config.json`, and drops the records that came after the checkpoint at `step`."""
        if not hosts.is_first():
            return
        plugins = {role: plugin.record() for role, plugin in config.components.plugins.items()}
        description = {
            "config": config.tables(),
            "plugins": plugins,
            **facts,
            "versions": versions(),
        }
        first = self.description()["first_version"] if step else FORMAT_VERSION
        versioned = {"format_version": FORMAT_VERSION, "first_version": first}
        write_json(self._config, versioned | description)
        if not step:
            self.findings.unlink(missing_ok=True)
        kept = [record for record in self.records() if record["step"] <= step]
        write_text(self._metrics, "".join(json.dumps(record) + "\n" for record in kept))
        self._events = Events(self.path / "tensorboard", kept) if config.tensorboard else None

    def keep_weights(self, weights: Path, twin: "RunFolder | None") -> None:
        """Copies a frozen backbone's weights into the run, since no checkpoint holds them.

        If another run, the `twin`, has a copy, it is shared by a hard link where possible.
        """
        if not hosts.is_first():
            return
        leases.check(self.path)
        partial = self.weights.with_suffix(".partial")
        partial.unlink(missing_ok=True)
        if twin:
            with contextlib.suppress(OSError):
                partial.hardlink_to(twin.weights)
        if not partial.exists():
            shutil.copyfile(weights, partial)
        partial.replace(self.weights)

    def drop_weights(self) -> None:
        """Deletes the checkpoints. Renaming them first leaves none half deleted."""
        leases.check(self.path)
        doomed = self.path / "checkpoints.discarded"
        shutil.rmtree(doomed, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            self.checkpoints.folder.rename(doomed)
            shutil.rmtree(doomed)

    def models(self) -> Checkpoints:
        """Returns the checkpoints of the model to use: the averaged one's, if the run averages."""
        stored = self.description()["config"]
        is_average = stored.get("swad") or stored.get("average_from")
        return self.checkpoints.averages if is_average else self.checkpoints

    def model(self, like: State) -> State:
        """Restores the selected model's state, with the leaves that `like` has."""
        checkpoints = self.models()
        last, problems = checkpoints.last_usable()
        if last is None and self.result() and (self.path / "trial.json").exists():
            raise InputError(
                f"The run {self.path} has no weights, as its sweep did not select it. To train it "
                "again, repeat the sweep with --keep-weights all."
            )
        if last is None:
            kind = "checkpoint" if checkpoints is self.checkpoints else "average"
            raise InputError(f"The run {self.path} has no {kind} yet.")
        for problem in problems:
            warnings.warn(problem, stacklevel=4)
        if not self.is_finished():
            warnings.warn(
                f"The run {self.path} has not finished: it is at step {last}.", stacklevel=4
            )
        selected = checkpoints.selection(last).step
        state = checkpoints.restore(last if selected < 0 else selected, like)
        checkpoints.clear_cache()
        return state

    def keep_profile(self, profile: Profile | None) -> None:
        if profile and hosts.is_first():
            write_text(
                self._profile, json.dumps({"format_version": FORMAT_VERSION} | profile._asdict())
            )

    def profile(self) -> Profile | None:
        """Returns the spread of a table's columns in each training domain, if the run stored it."""
        if not self._profile.exists():
            return None
        stored = read_versioned(self._profile, FORMAT_VERSION, "cuts", "a run")
        return Profile(*(stored[key] for key in Profile._fields))

    def append(self, record: dict[str, Any]) -> None:
        if not leases.may_write(self.path):  # The loop then stops every host.
            return
        if hosts.is_first():
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(replace_non_finite(record)) + "\n")
        if self._events:
            self._events.append(replace_non_finite(record))

    def forget_records(self) -> None:
        write_text(self._metrics, "")

    def records(self) -> list[dict[str, Any]]:
        """Returns the records of `metrics.jsonl`, without a last line that a kill cut short."""
        text = self._metrics.read_text(encoding="utf-8") if self._metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def finish(self, result: dict[str, Any]) -> None:
        if hosts.is_first():
            write_json(self._result, {"format_version": FORMAT_VERSION, **result})

    def result(self) -> dict[str, Any] | None:
        """Returns the contents of `result.json`, or None until training has ended."""
        if not self._result.exists():
            return None
        return read_versioned(self._result, FORMAT_VERSION, "scores", "a run")


def usable_step(checkpoints: Checkpoints) -> int:
    """Returns the step of the last intact checkpoint, or 0, and warns of damaged ones."""
    return checkpoints.step_to_resume(lambda problem: say(f"Warning: {problem}")) or 0
