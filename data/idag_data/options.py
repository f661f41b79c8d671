"""The options for reading a user's data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

EDITION = 4


@dataclass(frozen=True, kw_only=True)
class Options:
    """Says how to read a user's data. The fields are keywords of `load` and settings of a run.

    Attributes:
        data_dir: The folder that holds a named set or a TensorFlow Datasets set.
        seed: The seed of a digit set's colours, label noise and domains.
        label: The table's column, or the TensorFlow Datasets feature, to predict.
        domain: The column or feature that gives each example's domain.
        task: If unset, labels that are fractions or over 50 different numbers mean regression.
        positive: Makes the label binary: the positive values, or one comparison such as ">0".
        ignore: Columns to leave out.
        keep: Columns to learn from though they look like an identifier or a split. Naming the
            label makes a class of every value that it has, such as NA or −1.
        categorical: Columns that are categories though they look like numbers or dates.
        missing: Codes for a missing value, each as COLUMN=VALUE.
        decimal: The decimal mark, for a table in which it is ambiguous.
        date_order: How to read dates such as 01/02/03, for a table in which they are ambiguous.
        sheet: A workbook's sheet, by name or by number from 1. If unset, the one with the named
            columns.
        keep_integers: Whether an integer array `x`, [rows] or [rows, tokens], reaches the model as
            it is. Otherwise it is a table of numbers.
        image_column: The table's column of image paths, or "auto" to look for it. If unset, a
            table is one of images only if it has no other column to learn from.
        image_size: The side, in pixels, to which image files are resized.
        skip_unreadable: Whether to leave out image files that cannot be read, or refuse them.

    Example:
        >>> dataset = idag_data.load(patients, label="age", domain="site", task="regression")
        >>> dataset.classes
        ()
    """

    data_dir: str | None = None
    seed: int = 0

    label: str | None = None
    domain: str | None = None
    task: Literal["classification", "regression"] | None = None
    positive: tuple[str, ...] = ()

    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    date_order: Literal["day-first", "month-first", "year-first"] | None = None
    sheet: str | None = None
    keep_integers: bool = False

    image_column: str | None = None
    image_size: int = 224
    skip_unreadable: bool = False

    @property
    def data_path(self) -> Path | None:
        """`data_dir` as a path, with `~` expanded."""
        return None if self.data_dir is None else Path(self.data_dir).expanduser()

    @property
    def edition(self) -> int:
        """The version of the reading rules, which is that of the run format that uses them."""
        return EDITION

    @property
    def as_released(self) -> bool:
        """Whether to read images and folders as releases before run format 4 did."""
        return self.edition < 4


@dataclass(frozen=True, kw_only=True)
class EarlierOptions(Options):
    """Reads data as an earlier release did, so that its runs resume as they began.

    Edition 3 keeps identifiers, a table's split column and labels such as NA, merges all spellings
    of a name, and has no tick boxes or durations. Edition 2 also takes `#DIV/0!` for a name.
    """

    earlier_edition: int = 3

    @property
    def edition(self) -> int:
        return self.earlier_edition
