"""The folder that `idag views` writes. docs/formats.md describes it."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Part, Rows, in_parts
from idag_data.errors import InputError, listed
from idag_data.images.files import ImageFiles, check_images
from idag_data.sources.checks import content_bytes
from idag_data.versioned import read_versioned

FORMAT_VERSION = 1

Views = dict[str, dict[str, tuple[Rows, NDArray[np.bool_]]]]
"""By domain and then by style: the views, and which examples have one."""


def inputs_digest(x: Rows) -> str:
    """Computes a digest of the images alone, so that file names and labels may change."""
    data = "".join(sorted(x.digests)).encode() if isinstance(x, ImageFiles) else content_bytes(x)
    return hashlib.sha256(data).hexdigest()


class LearnedViews:
    """Locates and reads the files in a folder of learned views.

    Its subfolders are named by the domains' numbers, since a domain's name can be any text.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "views.json"

    def description(self) -> dict[str, Any]:
        """Reads `views.json`."""
        return read_versioned(self.manifest, FORMAT_VERSION, "domains", "a folder of views")

    def files(self, source: int, target: int, x: Rows) -> list[Path]:
        """Returns the paths of the views of `x`: a picture for each image file, or one array."""
        folder = self.path / f"{source}-to-{target}"
        if isinstance(x, ImageFiles):
            return [folder / f"{digest[:24]}.png" for digest in x.digests]
        return [folder / "views.npy"]

    def _problems(self, dataset: Dataset, test_domain: str | None) -> Iterator[str]:
        """Yields the reasons why these views cannot be used with this data."""
        description = self.description()
        made_from = description["domains"]
        if test_domain in made_from:
            yield (
                f"saw the test domain {test_domain} and would leak it into training. Make others "
                f"with `idag views --test-domain {test_domain}`."
            )
        if absent := [name for name in made_from if name not in dataset.domains]:
            yield f"were made from other data, with the domain {listed(absent)}."
        if leaked := [name for name in in_parts(dataset.domains, Part.TEST) if name in made_from]:
            yield (
                f"saw the test examples of {listed(leaked)} and would leak them into training. "
                "Use ready-made views, such as --views recolour."
            )
        digests = {name: inputs_digest(dataset.domains[name].x) for name in made_from}
        if changed := [name for name in made_from if digests[name] != made_from[name]]:
            yield (
                f"are stale: the images of {listed(changed)} are not those that they were made "
                f"from. Make them again, or if --seed draws this data, use {description['seed']}."
            )
        if not description["finished"]:
            yield "are unfinished: repeat the `idag views` command."

    def _load(self, source: int, target: int, x: Any) -> Rows:
        paths = self.files(source, target, x)
        if absent := [row for row, path in enumerate(paths) if not path.exists()]:
            of = f", the view of {x.paths[absent[0]]}" if isinstance(x, ImageFiles) else ""
            raise InputError(
                f"{len(absent):,} files of views are missing, such as {paths[absent[0]]}{of}. "
                "Repeat the `idag views` command to write them."
            )
        if isinstance(x, ImageFiles):
            return checked_views(paths, x.size)
        try:
            return np.load(paths[0]).reshape(x.shape)
        except (ValueError, EOFError) as error:
            raise InputError(
                f"{paths[0]} is damaged. Delete it and repeat `idag views`."
            ) from error

    def read(
        self, dataset: Dataset, train_domains: Sequence[str], test_domain: str | None
    ) -> Views:
        """Returns each training domain's views in the other domains' styles."""
        for problem in self._problems(dataset, test_domain):
            raise InputError(f"The views in {self.path} {problem}")
        names = list(self.description()["domains"])
        views: Views = {}
        for source, name in enumerate(names):
            x = dataset.domains[name].x
            views[name] = {
                style: (self._load(source, target, x), np.ones(len(x), bool))
                for target, style in enumerate(names)
                if target != source and name in train_domains
            }
        return views


def checked_views(paths: Sequence[Path], size: int) -> ImageFiles:
    """Checks view files, and raises an error if any cannot be read."""
    files, problems = check_images(paths, size)
    if problems:
        raise InputError(f"{len(problems):,} views cannot be read: {listed(problems.values())}.")
    return files
