"""The folder that `idag views` writes. docs/formats.md describes it."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from idag_data.dataset import Dataset, Part, Rows, in_parts
from idag_data.errors import InputError, listed
from idag_data.images.files import ImageFiles
from idag_data.sources.checks import content
from idag_data.versioned import read_versioned
from idag_data.views.paired import Views, readable

FORMAT_VERSION = 1


def inputs_digest(x: Rows) -> str:
    """Computes a digest of the pictures alone, so that file names and labels may change."""
    own = "".join(sorted(x.digests)).encode() if isinstance(x, ImageFiles) else content(x)
    return hashlib.sha256(own).hexdigest()  # type: ignore[arg-type]


class LearnedViews:
    """Manages a folder of learned views.

    Its subfolders are named by the domains' numbers, since a domain's name can be any text.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "views.json"

    def description(self) -> dict[str, Any]:
        return read_versioned(self.manifest, FORMAT_VERSION, "domains", "a folder of views")

    def files(self, source: int, target: int, x: Rows) -> list[Path]:
        """Returns the paths of the views of `x`: a picture for each image file, or one array."""
        place = self.path / f"{source}-to-{target}"
        if isinstance(x, ImageFiles):
            return [place / f"{digest[:24]}.png" for digest in x.digests]
        return [place / "views.npy"]

    def _problems(self, dataset: Dataset, test_domain: str | None) -> Iterator[str]:
        description = self.description()
        made_from = description["domains"]
        if test_domain in made_from:
            yield (
                f"saw the test domain {test_domain}, so its score would not be honest. Make others "
                f"with `idag views --test-domain {test_domain}`."
            )
        if absent := [name for name in made_from if name not in dataset.domains]:
            yield f"were made from other data, with the domain {listed(absent)}."
        if tested := [name for name in in_parts(dataset.domains, Part.TEST) if name in made_from]:
            yield (
                f"saw the test examples of {listed(tested)}, so their score would not be honest. "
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
            return readable(paths, x.size)
        try:
            return np.load(paths[0]).reshape(x.shape)
        except (ValueError, EOFError) as error:
            raise InputError(
                f"{paths[0]} is damaged. Delete it and repeat `idag views`."
            ) from error

    def read(
        self, dataset: Dataset, train_domains: Sequence[str], test_domain: str | None
    ) -> Views:
        for problem in self._problems(dataset, test_domain):
            raise InputError(f"The views in {self.path} {problem}")
        names = list(self.description()["domains"])
        views: Views = {}
        for source, name in enumerate(names):
            x = dataset.domains[name].x
            views[name] = {
                look: (self._load(source, target, x), np.ones(len(x), bool))
                for target, look in enumerate(names)
                if target != source and name in train_domains
            }
        return views
