"""Writing results so that a reader never finds half of one."""

import contextlib
import csv
import io
import json
import math
import re
import secrets
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from idag_bench.output.console import as_text
from idag_data.errors import InputError


def finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by None."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def refuse_url(path: Path) -> None:
    """Refuses a URL. As a path, `gs://bucket/run` would mean a local folder named `gs:`."""
    if url := re.match(r"([A-Za-z][\w+.-]+):(/|$)", path.as_posix()):
        raise InputError(
            f"{url[1]}:// starts a URL. Only a run of `train` or `fit` can be kept at one, under "
            "gs://. Give a local or mounted path."
        )


def _check_lease(path: Path) -> None:
    """Importing the module would import JAX, and a process that has not holds no lease."""
    if leases := sys.modules.get("idag_jax.training.leases"):
        leases.check(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a place to write, so that the file is replaced whole or not at all."""
    refuse_url(path)
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    _check_lease(path)
    try:
        yield partial
        _check_lease(path)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def named_by_user(path: Path) -> Path:
    """Makes the folders above a file, and follows a link so that it stays one."""
    refuse_url(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.resolve()


def save_text(path: Path, text: str) -> None:
    write_text(named_by_user(path), text)


def as_png(figure: Any, dpi: int) -> bytes:
    with warnings.catch_warnings():  # Matplotlib would print a name's control character as it is.
        warnings.filterwarnings("ignore", r"Glyph \d+ \([\x00-\x1f]")
        figure.savefig(png := io.BytesIO(), format="png", dpi=dpi)
    return png.getvalue()


def write_figure(path: Path, figure: Any, dpi: int) -> None:
    with replacing(path) as partial:
        partial.write_bytes(as_png(figure, dpi))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(finite(value), indent=2, ensure_ascii=False) + "\n")


def csv_text(rows: Iterable[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return text.getvalue()


def write_csv(path: Path, header: list[str], rows: Iterable[list[str]]) -> None:
    write_text(path, csv_text([header, *rows]))
