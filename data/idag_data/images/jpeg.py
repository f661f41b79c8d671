"""A fast path into Pillow's decoder, for JPEGs that need no rotation or colour conversion.

`Image.open` parses headers and feeds the decoder in Python, and so holds the GIL for longer.
"""

import struct
from typing import BinaryIO

from PIL import Image

_START = b"\xff\xd8"
_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
_SCAN = 0xDA
_HARMLESS = (0xE0, 0xDB, 0xC4, 0xDD, 0xFE)  # JFIF, the two tables, restarts and comments.
_HEADER_BYTES = 2048


def _plain_size(header: bytes) -> tuple[int, int] | None:
    """Returns the width and height of an 8-bit colour JPEG with no EXIF or other metadata."""
    offset, size = len(_START), None
    while header.startswith(_START) and offset + 10 <= len(header) and header[offset] == 0xFF:
        marker = header[offset + 1]
        if marker == _SCAN:
            return size
        if marker in _FRAMES:
            bits, height, width, channels = struct.unpack_from(">BHHB", header, offset + 4)
            size = (width, height) if (bits, channels) == (8, 3) else None
        elif marker not in _HARMLESS:
            break
        offset += 2 + (header[offset + 2] << 8 | header[offset + 3])
    return None


def plain_jpeg(file: BinaryIO, shorter_side_below: int, most_pixels: int) -> Image.Image | None:
    """Decodes a small, plain JPEG. Returns None for any other file, and for a damaged one."""
    header = file.read(_HEADER_BYTES)
    size = _plain_size(header)
    if not size or not 0 < min(size) < shorter_side_below or size[0] * size[1] > most_pixels:
        return None
    try:
        return Image.frombytes("RGB", size, header + file.read(), "jpeg", "RGB", "")
    except (OSError, ValueError):
        return None
