"""`idag predict`: a run's predictions for new files, as CSV."""

import csv
import io
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from idag_bench.output.console import escape_formula, say
from idag_bench.runs.trained_model import TrainedModel, cover_of, out_of_range_encoder, outputs_of
from idag_bench.settings.config import data_options
from idag_bench.settings.parsing import Settings, class_numbers
from idag_data import InputError
from idag_data.dataset import Rows
from idag_data.errors import listed
from idag_data.images.files import check_images, images_under
from idag_data.options import EarlierOptions
from idag_data.sources.arrays import as_rows, read_npz
from idag_data.sources.listing import image_column, listed_paths
from idag_data.tables.cells import AmbiguityError, Cells
from idag_data.tables.labels import unknown_labels
from idag_data.tables.reader import SUFFIXES, TEXT_SUFFIXES, read_in_parts, read_table
from idag_data.tables.scale import digits_needed
from idag_data.tables.source import known_columns_of_parts, read_cells

Shares = Mapping[str, float] | None
NamedRows = tuple[list[str], Rows]
"""The names of some inputs, and those inputs."""

_MOST_BYTES_HELD = 2**22  # More output waits in a temporary file.


def read_shares(model: TrainedModel, assignments: Sequence[str]) -> Shares:
    """Reads `--class-shares`, and checks them against the model's classes."""
    if not assignments:
        return None
    if not model.classes:
        raise InputError("--class-shares does not apply to regression.")
    shares = class_numbers(assignments, model.classes, "--class-shares")
    model.prior_shift(shares)
    return shares


def outputs_with_warnings(
    model: TrainedModel, parts: Iterable[NamedRows], shares: Shares
) -> Iterator[tuple[list[str], Any]]:
    """Yields each part's names and outputs, and then prints any warnings about their values."""
    out_of_range = out_of_range_encoder(model)
    for names, rows in parts:
        if len(rows):
            yield names, outputs_of(model, out_of_range.encode(rows), shares)
    for notice in out_of_range.notices():
        say(f"Warning: {notice}")


def _reads_images_as_format_3(model: TrainedModel) -> bool:
    """Tests for an image model from before run format 4, which stored no pixel ranges."""
    encoding = model.preparation.encoding
    return encoding.kind in ("images", "array") and encoding.ranges is None


def _read_images(model: TrainedModel, paths: list[Path], problems: list[str]) -> NamedRows:
    """Returns the readable images under these paths, and adds the others to `problems`."""
    files = []
    for path in paths:
        files += (under_path := images_under(path) if path.is_dir() else [path])
        if not under_path:
            problems.append(f"{path} holds no images.")
    images, unreadable = check_images(
        files, model.config.image_size, _reads_images_as_format_3(model)
    )
    problems += unreadable.values()
    images = images[np.array([row for row in range(len(files)) if row not in unreadable], int)]
    return list(images.paths), images


def _listed_images(
    model: TrainedModel, path: Path, overrides: Settings, problems: list[str]
) -> list[Path]:
    """Returns the images that a table lists, and adds its blank rows to `problems`."""
    options, notices = reading_options(model, overrides), list[str]()
    cells = Cells(read_cells(path, options, model.known_columns, notices), path)
    for notice in notices:
        say(f"Note: {path}: {notice}")
    column = image_column(cells, path.parent, options, training=False)
    paths = dict(zip(cells.frame.index, listed_paths(cells, column, path.parent), strict=True))
    problems += [f"{path}, line {line}: no image is named." for line in paths if not paths[line]]
    return list(filter(None, paths.values()))


def _read_rows(
    model: TrainedModel, path: Path, options: Settings, whole: bool
) -> Iterator[NamedRows]:
    """Yields the rows of an `.npz` or a table. A text table comes in parts, unless `whole`."""
    kinds, suffix = model.known_columns, path.suffix.lower()
    if suffix == ".npz":
        rows = as_rows(read_npz(path, "x")["x"], path, model.config.keep_integers)
        yield [f"{path}:{row}" for row in range(len(rows))], rows
        return
    if structure := model.preparation.encoding.structure:
        raise InputError(f"{path}: this model takes arrays like {structure}.")
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: this model takes {listed(SUFFIXES)}.")
    notices: list[str] = []
    frames: Iterable[Any]
    if whole or options.get("sheet") or suffix not in TEXT_SUFFIXES:
        frames = [read_table(path, kinds, options.get("sheet"), model.config.sheet, notices)]
    else:
        frames = read_in_parts(path, kinds)
    for notice in notices:
        say(f"Note: {path}: {notice}")
    source = str(path)
    for table in known_columns_of_parts(frames, path, kinds, reading_options(model, options)):
        yield [f"{source}:{line}" for line in table.frame.index.tolist()], table


def reading_options(model: TrainedModel, overrides: Settings) -> Any:
    """Returns the run's options for reading, less those that belong to one file or one machine.

    The decimal mark, date order and sheet of training come with `model.known_columns`.
    """
    missing = (*model.config.missing, *overrides.get("missing", ()))
    changed: Settings = {
        "decimal": None,
        "date_order": None,
        "sheet": None,
        "skip_unreadable": False,
    }
    if not Path(model.config.data_dir or ".").is_dir():
        changed["data_dir"] = None
    if unknown_labels(model.classes, model.config):  # It has such a class, as NA or −1.
        changed["keep"] = (*model.config.keep, model.config.label or "y")
    changed |= overrides | {"missing": missing}
    options = data_options(vars(model.config) | changed)
    return (
        EarlierOptions(**vars(options), earlier_edition=3)
        if _reads_images_as_format_3(model)
        else options
    )


def _for_each_input(
    model: TrainedModel,
    paths: list[Path],
    options: Settings,
    write: Callable[[Iterable[NamedRows]], None],
) -> list[str]:
    """Calls `write` on each file, or on consecutive pictures. Returns what could not be read."""

    takes_images = model.preparation.encoding.kind in ("images", "array")

    def is_picture(path: Path) -> bool:
        return takes_images and path.suffix.lower() not in (*SUFFIXES, ".npz")

    def write_rows(path: Path) -> None:
        try:
            write(_read_rows(model, path, options, whole=False))
        except AmbiguityError:
            write(_read_rows(model, path, options, whole=True))

    problems: list[str] = []
    for pictures, run in itertools.groupby(paths, is_picture):
        for group in [list(run)] if pictures else [[path] for path in run]:
            try:
                if pictures:
                    write([_read_images(model, group, problems)])
                elif takes_images and group[0].suffix.lower() in SUFFIXES:
                    files = _listed_images(model, group[0], options, problems)
                    write([_read_images(model, files, problems)])
                else:
                    write_rows(group[0])
            except (InputError, FileNotFoundError, PermissionError, IsADirectoryError) as error:
                problems.append(str(error))
    return problems


def _csv(rows: Iterable[Iterable[Any]], separator: str = ",") -> str:
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _set(classes: Sequence[str], flags: Sequence[bool]) -> str:
    """Formats a prediction set as names joined by bars. A name that holds a bar is quoted."""
    return escape_formula(_csv([itertools.compress(classes, flags)], "|")[:-1])


def _columns(model: TrainedModel, outputs: Any, every_class: bool, cover: Any) -> list[Any]:
    """Returns the cells that follow the inputs' names, column by column."""
    if not model.classes:
        spread = model.preparation.target_spread
        numbers = np.hstack([outputs, cover(outputs)]) if cover else outputs
        label, *bounds = (
            [f"{value:.{digits_needed(value, spread, 7)}g}" for value in column]
            for column in numbers.T.tolist()
        )
        return [label, [""] * len(label), *bounds]
    probabilities, names = (
        softmax(outputs, axis=1),
        np.array([escape_formula(n) for n in model.classes], object),
    )
    shown = [probabilities.max(1), *(probabilities.T if every_class else ())]
    cells = [
        names[probabilities.argmax(1)],
        *([f"{p:.6g}" for p in column.tolist()] for column in shown),
    ]
    if cover:
        kinds, which = np.unique(cover(outputs), axis=0, return_inverse=True)
        cells.append(np.array([_set(model.classes, flags) for flags in kinds], object)[which])
    return cells


def predict(
    model: TrainedModel,
    paths: list[Path],
    options: Settings,
    shares: Shares,
    every_class: bool,
    coverage: float | None = None,
) -> None:
    """Writes CSV for all that can be read, and then raises an error that names the rest."""
    cover = None if coverage is None else cover_of(model, coverage)
    if cover and shares:
        raise InputError("--coverage was measured with training's class shares: give only one.")
    extra = [f"probability_{name}" for name in model.classes if every_class]
    extra += (["set"] if model.classes else ["lower", "upper"]) if cover else []
    sys.stdout.write(_csv([["input", "label", "probability", *extra]]))

    def write(parts: Iterable[NamedRows]) -> None:
        """Holds the lines back until the last part, so that a file gets all or none."""
        with tempfile.SpooledTemporaryFile(
            _MOST_BYTES_HELD, "w+", encoding="utf-8", errors="surrogateescape", newline=""
        ) as held:
            for names, outputs in outputs_with_warnings(model, parts, shares):
                cells = _columns(model, outputs, every_class, cover)
                held.write(_csv(zip(map(escape_formula, names), *cells, strict=True)))
            held.seek(0)
            shutil.copyfileobj(held, sys.stdout)

    if problems := _for_each_input(model, paths, options, write):
        raise InputError("No prediction for:\n  " + "\n  ".join(problems))
