"""Writes files atomically, so that a reader never sees a partial one."""

import contextlib
import csv
import io
import json
import math
import re
import secrets
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from idag_bench.output.console import escape_formula
from idag_data.errors import InputError


def replace_non_finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by None."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def refuse_url(path: Path) -> None:
    """Refuses a URL. As a path, `gs://bucket/run` would mean a local folder named `gs:`."""
    if url := re.match(r"([A-Za-z][\w+.-]+):(/|$)", path.as_posix()):
        raise InputError(
            f"{url[1]}:// starts a URL. Only a run of `train` or `fit` can be kept at one, under "
            "gs://. Give a local or mounted path."
        )


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block ends without an error.

    Raises:
        LeaseLostError: If another process has taken over the folder.
    """
    from idag_jax.training import leases  # It loads JAX, which some importers do not need.

    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    leases.check(path)
    try:
        yield partial
        leases.check(path)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def prepare_destination(path: Path) -> Path:
    """Creates a file's parent folders, and resolves its path so that a symlink is not replaced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.resolve()


def save_text(path: Path, text: str) -> None:
    """Writes text to a path that the user gave, creating its parent folders."""
    write_text(prepare_destination(path), text)


def as_png(figure: Any, dpi: int, title: str | None = None) -> bytes:
    """Renders a Matplotlib figure as PNG, with any `title` in its metadata."""
    with warnings.catch_warnings():  # The warning would print a name's control character raw.
        warnings.filterwarnings("ignore", r"Glyph \d+ \([\x00-\x1f\x7f-\x9f]")
        figure.savefig(png := io.BytesIO(), format="png", dpi=dpi, metadata={"Title": title})
    return png.getvalue()


def write_figure(path: Path, figure: Any, dpi: int, title: str | None = None) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(as_png(figure, dpi, title))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(replace_non_finite(value), indent=2, ensure_ascii=False) + "\n")


def csv_text(rows: Iterable[list[str]]) -> str:
    """Returns the rows as CSV, with cells that a spreadsheet would run as formulas escaped."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
    return text.getvalue()


def write_csv(path: Path, header: list[str], rows: Iterable[list[str]]) -> None:
    write_text(path, csv_text([header, *rows]))
