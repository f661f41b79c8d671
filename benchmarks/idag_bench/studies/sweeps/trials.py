"""Expands a study into its trials: one for each method, held-out domain, seed and draw."""

import functools
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from idag_bench.runs.resuming import read_as_stored, stored_settings
from idag_bench.settings.components import RunConfig
from idag_bench.settings.config import data_options
from idag_bench.settings.defaults import kind_of_data
from idag_bench.settings.early import named_set, read_data
from idag_bench.settings.parsing import Settings
from idag_bench.settings.resolve import resolve
from idag_bench.studies.sweeps.domainbed import Published
from idag_bench.studies.sweeps.search import Space, default_space, draw, whole_where_needed
from idag_bench.studies.sweeps.study import DiwaKind, Study, SweepConfig, SweepMethod
from idag_data.dataset import Dataset, Part, in_parts
from idag_data.errors import InputError, choose
from idag_data.options import Options
from idag_data.pipeline.splits import domain_roles
from idag_data.sources.digit_sets import DIGIT_SETS

T = TypeVar("T")

MAX_TRIALS = 100_000
FROM = " from "
"""In a row's name, it stands between a method and the one domain that it trains on."""


def group_by(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    """Returns the items by their keys, both in the order in which they first come."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def slug(name: str) -> str:
    """Returns a folder name that no other text gets, even where letter case is ignored."""
    plain = re.sub(r"[^a-z0-9+_-]+", "-", name.lower()).strip("-")[:40]
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return plain if name and plain == name else f"{plain}-{digest}"


@dataclass(frozen=True)
class SweepTrial:
    """One run of a sweep, as `sweep.json` lists it."""

    method: str
    test_domain: str
    seed: int
    draw: int
    left_out: str | None
    """For leave-one-domain-out selection, the training domain that this run is scored on."""
    drawn: Settings
    steps: int

    @property
    def folder(self) -> str:
        without = "" if self.left_out is None else f"-without-{slug(self.left_out)}"
        name = f"seed-{self.seed}-draw-{self.draw}{without}"
        return f"runs/{slug(self.method)}/{slug(self.test_domain)}/{name}"

    @property
    def cell(self) -> tuple[str, str, int]:
        """The method, test domain and seed. Selection picks one draw in each such cell."""
        return self.method, self.test_domain, self.seed

    @property
    def title(self) -> str:
        return f"{self.method}, {self.test_domain} held out, seed {self.seed}"


@dataclass(frozen=True)
class DiwaAverage(SweepTrial):
    """The mean of the weights of a cell's draws. A report shows it as a method with one draw."""

    kind: DiwaKind
    members: tuple[SweepTrial, ...]

    @classmethod
    def of(cls, members: Sequence[SweepTrial], kind: DiwaKind) -> "DiwaAverage":
        method, domain, seed = members[0].cell
        name, *source = method.partition(FROM)
        title, steps = "".join([f"{name}+diwa-{kind}", *source]), max(t.steps for t in members)
        return cls(title, domain, seed, 0, None, {"diwa": kind}, steps, kind, tuple(members))

    @property
    def among(self) -> list[list[int]]:
        """Each member's draw and steps. When they change, the average must be made again."""
        return sorted([trial.draw, trial.steps] for trial in self.members)

    @property
    def folder(self) -> str:
        method, domain, seed = self.members[0].cell
        return f"runs/{slug(method)}/{slug(domain)}/seed-{seed}-diwa-{self.kind}"


class Job(NamedTuple):
    """A trial with the settings that it was given, and those settings resolved."""

    trial: SweepTrial
    settings: Settings
    config: RunConfig


class DataReader:
    """Reads the data as the sweep in `out` first read it, and caches the latest data set."""

    def __init__(self, out: Path | None = None) -> None:
        read = functools.partial(read_as_stored, out) if out else read_data
        self._read = functools.lru_cache(maxsize=1)(read)
        self.stored = functools.cache(lambda name: stored_settings(out, slug(name)) if out else {})

    def __call__(self, data: str, options: Options) -> Dataset:
        return self._read(data, replace(options, seed=0))

    def for_job(self, job: Job) -> Dataset:
        """Returns a job's data. Only the digit sets depend on its seed."""
        # Not the config's options: its defaults may add some that the data was not read with.
        options = data_options(job.settings | {"keep_integers": job.config.keep_integers})
        is_seeded = named_set(job.config.data, options) in DIGIT_SETS
        return (self._read if is_seeded else self)(job.settings["data"], options)


class Row(NamedTuple):
    """A row of the table, with its data, and its config before any settings are drawn."""

    name: str
    method: SweepMethod
    config: RunConfig
    dataset: Dataset
    stored: Settings
    published: Published | None = None

    @property
    def space(self) -> Space:
        """What to search. A setting that the user gave is left out, unless `[search]` names it."""
        if self.method.search is not None:
            return self.method.search
        kind = kind_of_data(self.config.backbone, self.config.frozen, self.dataset)
        space = default_space(self.config, kind)
        space = self.published.space(space) if self.published else space
        return {key: options for key, options in space.items() if key not in self.method.settings}

    def training_domains(self, test_domain: str) -> list[str]:
        return list(domain_roles(self.dataset, test_domain, self.config.train_domains)[0])

    def job(self, seed: int, number: int, test_domain: str, left_out: str | None = None) -> Job:
        """Returns the job of draw `number`."""
        space, given = self.space, self.method.settings
        drawn = whole_where_needed(draw(space, seed, number), space, self.config)
        drawn = self.config.components.checked(drawn)
        settings = self.published.settings(given, drawn) if self.published else given | drawn
        settings |= {"test_domain": test_domain, "seed": seed}
        if left_out is not None:
            others = tuple(name for name in self.training_domains(test_domain) if name != left_out)
            settings |= {"test_domain": left_out, "train_domains": others}
        config, _ = resolve(settings, lambda *_: self.dataset, self.stored)
        trial = SweepTrial(self.name, test_domain, seed, number, left_out, drawn, config.steps)
        return Job(trial, settings, config)


def rows_of(study: Study, read: DataReader) -> Iterator[Row]:
    """Yields a row for each method and, with `single_domain`, one for each of its domains."""
    for name, method in study.per_method().methods.items():
        config, dataset = resolve(method.settings, read, read.stored(name))
        published = Published.of(config, dataset, study.config) if study.config.domainbed else None
        yield Row(name, method, config, dataset, read.stored(name), published)
        for domain in dataset.domains if method.single_domain else ():
            alone: Any = {"train_domains": (domain,)}
            title, single = name + FROM + domain, replace(method, settings=method.settings | alone)
            yield Row(
                title, single, replace(config, **alone), dataset, read.stored(title), published
            )


def _held_out(sweep: SweepConfig, row: Row) -> Iterator[tuple[str, str | None]]:
    """Yields each test domain with None, and then with each domain to leave out for selection."""
    config, domains = row.config, row.dataset.domains
    named = sweep.test_domains or [name for name in [config.test_domain] if name is not None]
    fixed = [choose(name, domains, "domain") for name in config.train_domains]
    for name in named or domains:
        if (tested := choose(name, domains, "domain")) in fixed:
            continue
        trained = row.training_domains(tested)
        yield tested, None
        for left in trained if sweep.selection == "leave-one-domain-out" else ():
            if in_parts({left: domains[left]}, Part.TEST):
                raise InputError(
                    f"Leaving {left} out would select on its test rows. Use --selection validation."
                )
            if len(trained) < 2:
                raise InputError("Leaving one domain out needs two training domains or more.")
            yield tested, left


def plan_jobs(study: Study, read: DataReader) -> Iterator[Job]:
    """Yields every job of the study."""
    sweep, count = study.config, 0
    for row in rows_of(study, read):
        # A solver has no checkpoints to choose among, so with one draw it needs no selection.
        selects = bool(row.space) or not row.config.components.solver
        can_select = row.config.validation_share or sweep.selection == "leave-one-domain-out"
        if selects and not can_select:
            raise InputError(
                "With a validation_share of 0, a sweep needs --selection leave-one-domain-out."
            )
        draws = min(row.method.draws or sweep.draws, sweep.draws) if selects else 1
        held_out = list(_held_out(sweep, row))
        if (count := count + len(held_out) * sweep.seeds * draws) > MAX_TRIALS:
            raise InputError(f"A sweep has at most {MAX_TRIALS:,} runs. Lower --draws or --seeds.")
        seeds = range(row.config.seed, row.config.seed + sweep.seeds)
        for seed, number, domains in itertools.product(seeds, range(draws), held_out):
            yield row.job(seed, number, *domains)
