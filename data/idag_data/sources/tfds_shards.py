"""Finds each image of a TensorFlow Datasets set in its TFRecord shards, to read it in place."""

import contextlib
import hashlib
import json
import logging
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from idag_data.cache import open_store
from idag_data.errors import InputError
from idag_data.images.image_bytes import byte_range
from idag_data.pipeline.runtime import tensorflow, traced
from idag_data.sources.tfds import library

_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_FOOTER_BYTES = 4  # The record's checksum.


def _ranges(shard: Path, feature: str) -> Iterator[tuple[int, int]]:
    """Yields where in the file each record holds the feature's bytes."""
    parse = tensorflow().train.Example.FromString
    with shard.open("rb") as file:
        while header := file.read(_HEADER.size):
            record_start = file.tell()
            record = file.read(_HEADER.unpack(header)[0])
            file.read(_FOOTER_BYTES)
            content = b"".join(parse(record).features.feature[feature].bytes_list.value)
            start = record_start + record.index(content)
            yield start, start + len(content)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """TFDS numbers its examples with a deprecated function, and TensorFlow would say so."""
    logger = tensorflow().get_logger()
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _records(builder: Any, feature: str) -> Iterator[tuple[str, int]]:
    """Yields each example's shard and its number there, in the order that `as_dataset` has."""
    tfds, decoders = library(), library().decode.SkipDecoding()
    for name in reversed(feature.split("/")):
        decoders = {name: decoders}
    for split in sorted(builder.info.splits):
        with _without_warnings():
            examples = builder.as_dataset(
                split=split, decoders=decoders, read_config=tfds.ReadConfig(add_tfds_id=True)
            )
        names = examples.map(traced(lambda example: example["tfds_id"])).batch(1024)
        for batch in names.as_numpy_iterator():
            for name in batch:
                shard, _, number = name.decode().rpartition("__")
                yield shard, int(number)


def _index(builder: Any, feature: str) -> list[tuple[str, int, int]]:
    records = list(_records(builder, feature))
    shards = {shard for shard, _ in records}
    ranges = {shard: list(_ranges(Path(builder.data_dir, shard), feature)) for shard in shards}
    return [(shard, *ranges[shard][number]) for shard, number in records]


def image_places(builder: Any, feature: str) -> list[Path]:
    """Lists the `byte_range` of each example's image. The cache keeps the ranges, and no image."""
    folder, file_format = Path(builder.data_dir).absolute(), builder.info.file_format
    if file_format not in (None, library().core.FileFormat.TFRECORD):
        raise InputError(
            f"{folder} holds {file_format.value} files, and images are read from TFRecords. "
            "Prepare the set with `tfds build --file_format=tfrecord`."
        )
    files = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in sorted(folder.iterdir())]
    key = hashlib.sha256(json.dumps([feature, files]).encode()).hexdigest()
    with open_store("tfds-ranges") as store:
        if (index := store.get(key)) is None:
            store.put([(key, index := json.dumps(_index(builder, feature)).encode())])
    return [folder / byte_range(*place) for place in json.loads(index)]
