"""The named image benchmarks, read from the folders that they are distributed as."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from idag_data.dataset import Dataset, Part
from idag_data.errors import InputError, fold, listed
from idag_data.options import Options
from idag_data.sources import spawrious
from idag_data.sources.folders import Entry, class_entries, image_dataset, subfolders
from idag_data.tables.cells import Cells
from idag_data.tables.parts import NUMBERED, decoded
from idag_data.tables.reader import read_table

_BENCHMARKS = {
    "pacs": (
        "PACS (Li, Yang, Song and Hospedales, 2017)",
        (("art_painting",), ("cartoon",), ("photo",), ("sketch",)),
    ),
    "vlcs": (
        "VLCS (Fang, Xu and Rockmore, 2013)",
        (("Caltech101", "CALTECH"), ("LabelMe",), ("SUN09", "SUN"), ("VOC2007", "PASCAL")),
    ),
    "office-home": (
        "Office-Home (Venkateswara, Eusebio, Chakraborty and Panchanathan, 2017)",
        (("Art",), ("Clipart",), ("Product",), ("Real World", "RealWorld")),
    ),
    "domain-net": (
        "the six archives of DomainNet (Peng and others, 2019)",
        (("clipart",), ("infograph",), ("painting",), ("quickdraw",), ("real",), ("sketch",)),
    ),
}
"""What to download, and each domain's name followed by the other names of its folder."""

_TRAP_DOMAINS = {number: f"L{number}" for number in ("100", "38", "43", "46")}
_TRAP_CLASSES = "bird bobcat cat coyote dog empty opossum rabbit raccoon squirrel".split()  # noqa: SIM905
_TRAP_IMAGES, _TRAP_ANNOTATIONS = "eccv_18_all_images_sm", "eccv_18_annotation_files"
_TRAP_FILES = ("train", "cis_val", "cis_test", "trans_val", "trans_test")

_HEADER_BYTES = 4096
_HOSPITALS = {str(number): f"hospital_{number}" for number in range(5)}
_WHOLE_HOSPITALS = {"hospital_1": Part.VALIDATION, "hospital_2": Part.TEST}
"""Camelyon17's hospitals that validate and test. Its split column does not mark them."""


def _candidate_folders(options: Options) -> Iterator[Path]:
    """Yields the folders that may hold a named set: `data_dir`, and two levels below it."""
    level = [root] if (root := options.data_path) and root.is_dir() else []
    yield from level
    for _ in range(2):
        level = [sub for parent in level for sub in subfolders(parent)]
        yield from level


def _not_found(name: str, options: Options, advice: str) -> InputError:
    where = f"in {options.data_path}" if options.data_dir else "downloaded for you"
    return InputError(f"{name} is not {where}. {advice}")


def _benchmark_entries(folder: Path, domain: str) -> list[Entry]:
    """Lists a domain's images. Of VLCS's first release it reads only `full` and `test`.

    Its `train` and `crossval` folders repeat `full`.
    """
    parts = [folder / "full", folder / "test"] if (folder / "full").is_dir() else [folder]
    return [entry for part in parts if part.is_dir() for entry in class_entries(part, domain)]


def _domain_entries(folder: Path, domains: Sequence[tuple[str, ...]]) -> list[Entry]:
    """Lists the images if each domain has a folder in `place`, under any of its names."""
    present = {fold(sub.name): sub for sub in subfolders(folder)}
    folders = {
        names[0]: present[fold(spelling)]
        for names in domains
        for spelling in names
        if fold(spelling) in present
    }
    if len(folders) < len(domains):
        return []
    return [entry for domain, path in folders.items() for entry in _benchmark_entries(path, domain)]


def load_benchmark(name: str, options: Options, training: bool) -> Dataset:
    """Loads one of the sets that are laid out as `domain/class/image`."""
    source, domains = _BENCHMARKS[name]
    for folder in _candidate_folders(options):
        if entries := _domain_entries(folder, domains):
            return image_dataset(entries, options, training)
    folders = listed(names[0] for names in domains)
    advice = f"unpack it so that the folders {folders} lie side by side, and pass their parent"
    raise _not_found(name, options, f"Get {source}, {advice} as --data-dir.")


def _annotated_entries(path: Path, images: Path) -> set[Entry]:
    """Lists an image once for each of the ten classes that it shows."""
    try:
        content = json.loads(path.read_bytes())
        classes = {item["id"]: item["name"] for item in content["categories"]}
        by_id = {item["id"]: item for item in content["images"]}
        pairs = [(by_id[a["image_id"]], classes[a["category_id"]]) for a in content["annotations"]]
        return {
            Entry(images / image["file_name"], label, domain)
            for image, label in pairs
            if label in _TRAP_CLASSES and (domain := _TRAP_DOMAINS.get(str(image["location"])))
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as camera-trap annotations ({error}). Unpack it again."
        ) from error


def _trap_entries(folder: Path) -> list[Entry]:
    """Lists the images in DomainBed's folders or in the unpacked archives, in the same order."""
    domains = [(name, f"location_{number}") for number, name in _TRAP_DOMAINS.items()]
    images, annotations = folder / _TRAP_IMAGES, folder / _TRAP_ANNOTATIONS
    entries = _domain_entries(folder, domains)
    if not entries and images.is_dir() and annotations.is_dir():
        files = (annotations / f"{name}_annotations.json" for name in _TRAP_FILES)
        entries = list(set().union(*(_annotated_entries(path, images) for path in files)))
    return sorted(entries, key=lambda entry: (entry.label, entry.path))


def load_terra_incognita(options: Options, training: bool) -> Dataset:
    """Loads DomainBed's four locations and ten classes of the Caltech Camera Traps."""
    for entries in filter(None, map(_trap_entries, _candidate_folders(options))):
        return image_dataset(entries, options, training)
    advice = (
        "Get the Caltech Camera Traps of Beery, Van Horn and Perona (2018), and pass as --data-dir "
        f"the folder that holds {_TRAP_IMAGES} and {_TRAP_ANNOTATIONS}, or DomainBed's "
        f"{listed(f'location_{n}' for n in _TRAP_DOMAINS)}."
    )
    raise _not_found("terra-incognita", options, advice)


def load_spawrious(variant: str, options: Options, training: bool) -> Dataset:
    """Loads dogs whose backgrounds tell the breed in two domains, and mislead in the third."""
    for folder in _candidate_folders(options):
        if spawrious.is_root(folder):
            entries = spawrious.entries(variant, folder)
            is_test = np.array([entry.domain == spawrious.TEST for entry in entries])
            parts = np.where(is_test, Part.TEST, Part.TRAIN).astype(np.int8)
            return image_dataset(entries, options, training, parts=parts)
    advice = "unpack it, and pass the folder that holds 0 and 1 as --data-dir"
    source = "spawrious224 (Lynch, Dovonon, Kaddour and Silva, 2023)"
    raise _not_found(f"spawrious-{variant}", options, f"Get {source}, {advice}.")


def _metadata(
    name: str, source: str, columns: Sequence[str], options: Options
) -> tuple[Path, Cells]:
    """Finds a WILDS set's folder and reads its `metadata.csv`, recognised by its columns."""
    for folder in _candidate_folders(options):
        if (path := folder / "metadata.csv").is_file():
            with path.open("rb") as file:
                top = file.read(_HEADER_BYTES).lower()
            if columns[0].encode() in top:
                cells = Cells(read_table(path, columns), path)
                if absent := [column for column in columns if not cells.has(column)]:
                    raise InputError(f"{path} lacks columns that {name} has: {listed(absent)}.")
                return folder, cells
    advice = "unpack it, and pass the folder that holds its metadata.csv as --data-dir"
    raise _not_found(name, options, f"Get {source}, {advice}.")


def _texts(cells: Cells, column: str) -> list[str]:
    return [text.strip() for text in cells.text(cells.find(column))]


def load_camelyon17(options: Options, training: bool) -> Dataset:
    """Loads tissue patches from five hospitals. Three train, one validates and one tests."""
    where = ("x_coord", "y_coord", "patient", "node")
    source = "WILDS's camelyon17_v1.0 (Bandi and others, 2018)"
    folder, cells = _metadata("camelyon17", source, (*where, "tumor", "center", "split"), options)
    paths = []
    for x, y, patient, node in zip(*(_texts(cells, column) for column in where), strict=True):
        slide = f"patient_{patient.zfill(3)}_node_{node}"
        paths.append(folder / f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png")
    labels = decoded(cells, "tumor", {"0": "normal", "1": "tumor"}, "0 or 1")
    hospitals = decoded(cells, "center", _HOSPITALS, "a hospital from 0 to 4")
    within = decoded(cells, "split", {"0": Part.TRAIN, "1": Part.ID_VALIDATION}, "0 or 1")
    parts = np.array(list(map(_WHOLE_HOSPITALS.get, hospitals, within)), np.int8)
    return image_dataset(list(map(Entry, paths, labels, hospitals)), options, training, parts=parts)


def load_waterbirds(options: Options, training: bool) -> Dataset:
    """Loads birds on land or water backgrounds. Both domains have rows in all three parts."""
    source = "Waterbirds (Sagawa, Koh, Hashimoto and Liang), as WILDS's waterbirds_v1.0"
    folder, cells = _metadata(
        "waterbirds", source, ("img_filename", "y", "place", "split"), options
    )
    paths = [folder / name for name in _texts(cells, "img_filename")]
    labels = decoded(cells, "y", {"0": "landbird", "1": "waterbird"}, "0 or 1")
    grounds = decoded(cells, "place", {"0": "land", "1": "water"}, "0 or 1")
    parts = np.array(decoded(cells, "split", NUMBERED, "0, 1 or 2"), np.int8)
    return image_dataset(list(map(Entry, paths, labels, grounds)), options, training, parts=parts)


IMAGE_SETS: dict[str, Callable[[Options, bool], Dataset]] = {
    **{name: functools.partial(load_benchmark, name) for name in _BENCHMARKS},
    "terra-incognita": load_terra_incognita,
    "camelyon17": load_camelyon17,
    "waterbirds": load_waterbirds,
    **{f"spawrious-{name}": functools.partial(load_spawrious, name) for name in spawrious.VARIANTS},
}
