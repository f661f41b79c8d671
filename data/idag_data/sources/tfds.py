"""Access to TensorFlow Datasets: its builders, and the images inside their TFRecord shards."""

import contextlib
import hashlib
import json
import logging
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from idag_data.cache import Store
from idag_data.errors import InputError
from idag_data.images.decoding import byte_range
from idag_data.pipeline.runtime import tensorflow, traced

_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_FOOTER_BYTES = 4  # The record's checksum.


def library() -> Any:
    """Imports TensorFlow Datasets, with its look-ups in Google's bucket turned off."""
    tensorflow()
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # try_gcs=False leaves metadata look-ups on.
    return tfds


def declared_configs(name: str) -> set[str]:
    """Returns the configs that a set's code lists. A set that exists only as files has none."""
    try:
        return set(library().core.registered.imported_builder_cls(name).builder_configs)
    except Exception:  # If there is code and it is broken, `prepared` says so.
        return set()


def prepared(name: str, data_dir: Path | None, advice: str) -> Any:
    """Returns a set's builder. Any download is from the set's own source, never from a bucket."""
    tfds = library()
    try:
        builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
        if not builder.is_prepared():
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )
    except Exception as error:  # Each set's own code fails in its own way.
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"TensorFlow Datasets could not get {name} ({cause}). {advice}") from error
    return builder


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
    """Hides TensorFlow's warning about the deprecated function that TFDS numbers rows with."""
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


def image_ranges(builder: Any, feature: str) -> list[Path]:
    """Lists the `byte_range` of each example's image. The cache keeps the ranges, and no image."""
    folder, file_format = Path(builder.data_dir).absolute(), builder.info.file_format
    if file_format not in (None, library().core.FileFormat.TFRECORD):
        raise InputError(
            f"{folder} holds {file_format.value} files, and images are read from TFRecords. "
            "Prepare the set with `tfds build --file_format=tfrecord`."
        )
    files = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in sorted(folder.iterdir())]
    key = hashlib.sha256(json.dumps([feature, files]).encode()).hexdigest()
    if (index := (store := Store("tfds-ranges")).get(key)) is None:
        store.put([(key, index := json.dumps(_index(builder, feature)).encode())])
    return [folder / byte_range(*location) for location in json.loads(index)]
