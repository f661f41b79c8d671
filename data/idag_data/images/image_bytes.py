"""Where an encoded image is: in a file of its own, or in a range of a larger file's bytes."""

import io
import os
import re
from typing import BinaryIO

_RANGE = re.compile(r"(.+\.tfrecord[^/]*)#bytes=(\d+)-(\d+)", re.DOTALL)


def byte_range(shard: str | os.PathLike[str], start: int, stop: int) -> str:
    """Names an image inside a TFRecord file. The name serves wherever an image's path does."""
    return f"{shard}#bytes={start}-{stop}"


def open_bytes(path: str | os.PathLike[str]) -> BinaryIO:
    """Opens an image file, or the image that a `byte_range` names."""
    if not (match := _RANGE.fullmatch(os.fspath(path))):
        return open(path, "rb")  # noqa: PTH123  # Building a Path would hold the GIL for longer.
    with open(match[1], "rb") as shard:  # noqa: PTH123
        shard.seek(start := int(match[2]))
        return io.BytesIO(shard.read(int(match[3]) - start))
