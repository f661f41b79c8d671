"""The files of a run. docs/formats.md describes them."""

import dataclasses
import json
import platform
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

from idag_bench.config import RunConfig, build_config, flatten
from idag_bench.files import finite, write_json, write_text
from idag_data.errors import InputError
from idag_jax.training.checkpoint import Checkpoints

FORMAT_VERSION = 1

_LIBRARIES = ("idag-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_MAY_CHANGE = {"steps", "checkpoint_every", "log_every", "data", "data_dir", "skip_unreadable"}


class RunFolder:
    """Reads and writes one run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.weights = self.path / "backbone.safetensors"
        self._config = self.path / "config.json"
        self._metrics = self.path / "metrics.jsonl"
        self._result = self.path / "result.json"

    def description(self) -> dict[str, Any]:
        try:
            description = json.loads(self._config.read_text(encoding="utf-8"))
            version, _ = description["format_version"], description["config"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is not a run: it has no run's config.json.") from error
        if version > FORMAT_VERSION:
            raise InputError(f"The run {self.path} needs a newer release of idag-jax.")
        return description

    def config(self) -> RunConfig:
        return build_config(flatten(self.description()["config"]))

    def check_resumable(self, config: RunConfig, fingerprint: str) -> int:
        """The step that training goes on from. Refuses a folder that holds anything else's work.

        The data may have moved, but not changed.
        """
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        ours = (self._config, self._metrics, self._result, self.weights, self.checkpoints.folder)
        if not any(path.exists() for path in ours):
            return 0
        saved, wanted = (flatten(dataclasses.asdict(each)) for each in (self.config(), config))
        step = max(self.checkpoints.steps(), default=0)
        changes = [
            f"{key} was {saved[key]!r} and is now {value!r}"
            for key, value in wanted.items()
            if key not in _MAY_CHANGE and value != saved[key]
        ]
        if step and changes:
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Repeat those to resume it, or choose another --out."
            )
        if step and fingerprint != self.description()["data_fingerprint"]:
            raise InputError(
                f"{self.path} holds a run on other data: examples or labels have changed since. "
                "Choose another --out."
            )
        if step > config.steps:
            raise InputError(f"{self.path} has reached step {step}, past --steps {config.steps}.")
        return step

    def begin(self, config: RunConfig, facts: dict[str, Any], step: int) -> None:
        """Writes the description, and forgets records from after the checkpoint at `step`."""
        self.path.mkdir(parents=True, exist_ok=True)
        versions = {name: metadata.version(name) for name in _LIBRARIES}
        description = {
            "format_version": FORMAT_VERSION,
            "config": dataclasses.asdict(config),
            **facts,
            "versions": {"python": platform.python_version(), **versions},
        }
        write_json(self._config, description)
        kept = (json.dumps(record) + "\n" for record in self.records() if record["step"] <= step)
        write_text(self._metrics, "".join(kept))

    def keep_weights(self, weights: Path) -> None:
        """A frozen backbone is in no checkpoint, so the run keeps a copy of its file."""
        partial = self.weights.with_suffix(".partial")
        shutil.copyfile(weights, partial)
        partial.replace(self.weights)

    def append(self, record: dict[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(record)) + "\n")

    def records(self) -> list[dict[str, Any]]:
        """The whole lines of metrics.jsonl: a killed run may have left half of one."""
        text = self._metrics.read_text(encoding="utf-8") if self._metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def finish(self, result: dict[str, Any]) -> None:
        write_json(self._result, {"format_version": FORMAT_VERSION, **result})
