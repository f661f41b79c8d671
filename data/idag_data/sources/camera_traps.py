"""Terra Incognita: DomainBed's four locations and ten classes of the Caltech Camera Traps."""

import json
from pathlib import Path

from idag_data.dataset import Dataset
from idag_data.errors import InputError, listed
from idag_data.options import Options
from idag_data.sources.folders import Entry, absent, domain_entries, image_dataset, places

_DOMAINS = {number: f"L{number}" for number in ("100", "38", "43", "46")}
_CLASSES = "bird bobcat cat coyote dog empty opossum rabbit raccoon squirrel".split()  # noqa: SIM905
_IMAGES, _ANNOTATIONS = "eccv_18_all_images_sm", "eccv_18_annotation_files"
_FILES = ("train", "cis_val", "cis_test", "trans_val", "trans_test")


def _annotated(path: Path, images: Path) -> set[Entry]:
    """Lists an image once for each of the ten classes that it shows."""
    try:
        content = json.loads(path.read_bytes())
        classes = {each["id"]: each["name"] for each in content["categories"]}
        by_id = {each["id"]: each for each in content["images"]}
        pairs = [(by_id[a["image_id"]], classes[a["category_id"]]) for a in content["annotations"]]
        return {
            Entry(images / image["file_name"], label, domain)
            for image, label in pairs
            if label in _CLASSES and (domain := _DOMAINS.get(str(image["location"])))
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as camera-trap annotations ({error}). Unpack it again."
        ) from error


def _entries(place: Path) -> list[Entry]:
    """Reads the folders that DomainBed makes, or the archives as they unpack, in one order."""
    found = domain_entries(place, [(name, f"location_{n}") for n, name in _DOMAINS.items()])
    if not found and (place / _IMAGES).is_dir() and (place / _ANNOTATIONS).is_dir():
        files = (place / _ANNOTATIONS / f"{name}_annotations.json" for name in _FILES)
        found = list(set().union(*(_annotated(path, place / _IMAGES) for path in files)))
    return sorted(found, key=lambda entry: (entry.label, entry.path))


def load_terra_incognita(options: Options, training: bool) -> Dataset:
    for entries in filter(None, map(_entries, places(options))):
        return image_dataset(entries, options, training)
    raise InputError(
        f"{absent('terra-incognita', options)} Get the Caltech Camera Traps of Beery, Van Horn and "
        f"Perona (2018), and pass as --data-dir the folder that holds {_IMAGES} and "
        f"{_ANNOTATIONS}, or DomainBed's {listed(f'location_{n}' for n in _DOMAINS)}."
    )
