"""The six variants of Spawrious, which take their images from one folder of `0|1/place/breed`."""

from collections.abc import Iterator
from pathlib import Path

from idag_data.errors import InputError
from idag_data.images.files import images_under
from idag_data.sources.folders import Entry

TEST = "Test"
VARIANTS = {
    "o2o-easy": ("desert jungle dirt snow", "dirt snow desert jungle", "beach"),
    "o2o-medium": ("mountain beach dirt jungle", "jungle dirt beach snow", "desert"),
    "o2o-hard": ("jungle mountain snow desert", "mountain snow desert jungle", "beach"),
    "m2m-easy": ("desert mountain dirt jungle", "dirt jungle mountain desert", None),
    "m2m-medium": ("beach snow mountain desert", "desert mountain beach snow", None),
    "m2m-hard": ("dirt jungle snow beach", "snow beach dirt jungle", None),
}
"""Each breed's place in training, its place in the test, and any place that all breeds share."""

_BREEDS = ("bulldog", "dachshund", "labrador", "corgi")
_IMAGES_OF_A_BREED = 3168
_IN_OWN_PLACE = (0.97, 0.87)


def is_root(folder: Path) -> bool:
    return any(folder.glob(f"0/*/{_BREEDS[0]}"))


def _sources(variant: str) -> Iterator[tuple[str, str, str, int | None]]:
    """Yields a domain, a folder, its breed, and the most images to take from it."""
    training, testing, shared = VARIANTS[variant]
    for group, share in enumerate(_IN_OWN_PLACE):
        domain, own = f"SC_group_{group + 1}", int(share * _IMAGES_OF_A_BREED)
        for index, breed in enumerate(_BREEDS):
            if shared:
                yield domain, f"{group}/{training.split()[index]}", breed, own
                yield domain, f"{group}/{shared}", breed, _IMAGES_OF_A_BREED - own
                yield TEST, f"{group}/{testing.split()[index]}", breed, None
            else:  # In the second group, each pair of breeds swaps its places.
                yield domain, f"0/{training.split()[index ^ group]}", breed, _IMAGES_OF_A_BREED
                yield TEST, f"0/{testing.split()[index ^ group]}", breed, None


def entries(variant: str, root: Path) -> list[Entry]:
    """Lists a variant's images. Of a folder that it takes in part, they are the first by name."""
    listed = []
    for domain, place, breed, most in _sources(variant):
        if not (folder := root / place / breed).is_dir():
            raise InputError(f"spawrious-{variant} needs the folder {folder}. Unpack it again.")
        listed += [Entry(path, breed, domain) for path in images_under(folder)[:most]]
    return listed
