"""Access to TensorFlow Datasets."""

from pathlib import Path
from typing import Any

from idag_data.errors import InputError
from idag_data.pipeline.runtime import tensorflow


def library() -> Any:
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
