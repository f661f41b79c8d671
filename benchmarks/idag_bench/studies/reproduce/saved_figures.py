"""Makes an experiment that is no sweep resumable, by keeping each part's figures."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from idag_bench.output.files import write_json
from idag_bench.settings.parsing import Settings, differences
from idag_data import InputError
from idag_data.versioned import read_versioned

FORMAT_VERSION = 1


class SavedFigures:
    """Keeps named figures in one JSON file, with the settings that they came from."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._path = path
        self._saved: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "settings": settings,
            "parts": {},
        }
        if path.exists():
            self._saved = read_versioned(path, FORMAT_VERSION, "parts", "an experiment")
        if changes := differences(self._saved["settings"], settings, ()):
            raise InputError(
                f"{path.parent} holds other settings: {changes}. Choose another --out."
            )

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        if name not in self._saved["parts"]:
            self._saved["parts"][name] = compute()
            write_json(self._path, self._saved)
        return self._saved["parts"][name]
