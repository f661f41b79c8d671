"""How to read a user's data."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `load`, which are also settings of `idag train`."""

    data_dir: str | None = None
    """Where a named or a TensorFlow Datasets set is."""
    seed: int = 0
    """Draws a digit set's colours and label noise, and deals its domains."""

    label: str | None = None
    domain: str | None = None
    """A table's columns, or a TensorFlow Datasets set's features."""
    task: Literal["classification", "regression"] | None = None
    """If unset, labels that are fractions or over 50 different numbers mean regression."""
    positive: tuple[str, ...] = ()
    """Makes the label binary: the positive values, or one comparison such as ">0"."""

    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    """Columns that are categories though they look like numbers or dates."""
    missing: tuple[str, ...] = ()
    """Codes for a missing value, each as COLUMN=VALUE."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a table that leaves it open."""
    date_order: Literal["day-first", "month-first", "year-first"] | None = None
    """How to read dates such as 01/02/03, for a table that leaves it open."""
    sheet: str | None = None
    """A workbook's sheet, by name or by number from 1. If unset, the one with the named columns."""

    image_size: int = 224
    skip_unreadable: bool = False
