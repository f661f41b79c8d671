"""A run's records as TensorBoard's event file."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from idag_bench.settings.parsing import flatten
from idag_data.pipeline.runtime import tensorflow


class Events:
    """Writes records as scalar summaries.

    It starts the file anew from `records`, so that a resumed run shows no step twice.
    """

    def __init__(self, folder: Path, records: Iterable[dict[str, Any]]) -> None:
        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.idag"):
            old.unlink()
        path = folder / f"events.out.tfevents.{int(time.time())}.idag"
        self._writer = tensorflow().io.TFRecordWriter(str(path.resolve()))
        for record in records:
            self.append(record)

    def append(self, record: dict[str, Any]) -> None:
        event = tensorflow().compat.v1.Event(step=int(record["step"]), wall_time=time.time())
        for name, value in flatten(record).items():
            if name != "step" and value is not None:
                event.summary.value.add(tag=name.replace(".", "/", 1), simple_value=value)
        self._writer.write(event.SerializeToString())
        self._writer.flush()
