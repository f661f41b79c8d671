"""Camelyon17 and Waterbirds as WILDS distributes them: images, and a `metadata.csv`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from idag_data.dataset import Dataset, Part
from idag_data.errors import InputError, listed
from idag_data.options import Options
from idag_data.sources.folders import Entry, absent, image_dataset, places
from idag_data.tables.cells import Cells
from idag_data.tables.parts import NUMBERED, decoded
from idag_data.tables.reader import read_table

_HEADER_BYTES = 4096
_HOSPITALS = {str(number): f"hospital_{number}" for number in range(5)}
_WHOLE_HOSPITALS = {"hospital_1": Part.VALIDATION, "hospital_2": Part.TEST}
"""The file's own split column does not say so."""


def _metadata(
    name: str, source: str, columns: Sequence[str], options: Options
) -> tuple[Path, Cells]:
    """Finds the set's folder and reads its table. Other sets' tables have the same name."""
    for place in places(options):
        if (path := place / "metadata.csv").is_file():
            with path.open("rb") as file:
                top = file.read(_HEADER_BYTES).lower()
            if columns[0].encode() in top:
                cells = Cells(read_table(path, columns), path)
                if lacking := [column for column in columns if not cells.has(column)]:
                    raise InputError(f"{path} lacks columns that {name} has: {listed(lacking)}.")
                return place, cells
    raise InputError(
        f"{absent(name, options)} Get {source}, unpack it, and pass the folder that holds its "
        "metadata.csv as --data-dir."
    )


def _texts(cells: Cells, column: str) -> list[str]:
    return [text.strip() for text in cells.text(cells.find(column))]


def load_camelyon17(options: Options, training: bool) -> Dataset:
    """Loads tissue patches from five hospitals. Three train, one validates and one tests."""
    where = ("x_coord", "y_coord", "patient", "node")
    source = "WILDS's camelyon17_v1.0 (Bandi and others, 2018)"
    folder, cells = _metadata("camelyon17", source, (*where, "tumor", "center", "split"), options)
    paths = []
    for x, y, patient, node in zip(*(_texts(cells, column) for column in where), strict=True):
        slide = f"patient_{patient.zfill(3)}_node_{node}"
        paths.append(folder / f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png")
    labels = decoded(cells, "tumor", {"0": "normal", "1": "tumor"}, "0 or 1")
    hospitals = decoded(cells, "center", _HOSPITALS, "a hospital from 0 to 4")
    within = decoded(cells, "split", {"0": Part.TRAIN, "1": Part.ID_VALIDATION}, "0 or 1")
    parts = np.array(list(map(_WHOLE_HOSPITALS.get, hospitals, within)), np.int8)
    return image_dataset(list(map(Entry, paths, labels, hospitals)), options, training, parts=parts)


def load_waterbirds(options: Options, training: bool) -> Dataset:
    """Loads birds before two kinds of background. Each has rows in all three parts."""
    source = "Waterbirds (Sagawa, Koh, Hashimoto and Liang), as WILDS's waterbirds_v1.0"
    folder, cells = _metadata(
        "waterbirds", source, ("img_filename", "y", "place", "split"), options
    )
    paths = [folder / name for name in _texts(cells, "img_filename")]
    labels = decoded(cells, "y", {"0": "landbird", "1": "waterbird"}, "0 or 1")
    grounds = decoded(cells, "place", {"0": "land", "1": "water"}, "0 or 1")
    parts = np.array(decoded(cells, "split", NUMBERED, "0, 1 or 2"), np.int8)
    return image_dataset(list(map(Entry, paths, labels, grounds)), options, training, parts=parts)
