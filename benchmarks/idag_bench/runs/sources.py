"""The folders that a run reads its examples from, in which nothing may be written."""

from pathlib import Path
from typing import Any

from idag_bench.output.destinations import output_kinds
from idag_bench.settings.parsing import PythonObject
from idag_data import Dataset
from idag_data.images.files import ImageFiles
from idag_data.sources.digit_sets import DIGIT_SETS
from idag_data.sources.image_sets import IMAGE_SETS


def data_folders(data: Any, dataset: Dataset | None = None) -> list[Path]:
    """Returns the folder that `data` names or, for a named set, the one that its images are in."""
    if (
        isinstance(data, PythonObject)
        or not isinstance(data, str | Path)
        or data in ("", *DIGIT_SETS)
    ):
        return []
    if dataset and data in IMAGE_SETS:
        files = [
            examples.x
            for examples in dataset.domains.values()
            if isinstance(examples.x, ImageFiles)
        ]
        parents = [set(Path(x.paths[0]).absolute().parents) for x in files if len(x)]
        if len(parents) > 1 and (shared := set.intersection(*parents)):
            return [max(shared, key=lambda parent: len(parent.parts))]
    return [Path(data).expanduser()]


def stored_data_folders(data: str) -> list[Path]:
    """Returns `data_folders` for a stored path, which may be relative to another directory."""
    folders = data_folders(data)
    return [
        folder for folder in folders if folder.name not in ("", "..") and not output_kinds(folder)
    ]
