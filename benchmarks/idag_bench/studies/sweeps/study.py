"""What a sweep is asked to do, and the trials that this comes to."""

import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from idag_bench.runs.resuming import read_as_stored, stored_settings
from idag_bench.settings.config import RunConfig, checked_early, data_options
from idag_bench.settings.defaults import kind_of_data
from idag_bench.settings.parsing import Settings, build_config, checked, flatten, kinds_of
from idag_bench.settings.registry import DEFAULT
from idag_bench.settings.resolve import checked_names, named_set, read_data, resolve
from idag_bench.studies.sweeps.search import Space, draw, usual_space
from idag_data import Dataset, InputError
from idag_data.dataset import Part, in_parts
from idag_data.errors import choose, listed
from idag_data.options import Options
from idag_data.pipeline.splits import roles
from idag_data.sources.loading import DIGIT_SETS

Rule = Literal["validation", "leave-one-domain-out", "last", "oracle"]
Diwa = Literal["uniform", "greedy"]

MOST_TRIALS = 100_000
FROM = " from "
"""In a row's name, between a method and the one domain that it trains on."""


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """The `[sweep]` table."""

    draws: int = 20
    seeds: int = 3
    selection: Rule = "validation"
    test_domains: tuple[str, ...] = ()
    """By default each domain in turn."""
    diwa: tuple[Diwa, ...] = ()
    """Each adds a row for every method that takes steps."""
    same_network: bool = True
    """If false, each algorithm keeps the bottleneck that it has by default."""

    def __post_init__(self) -> None:
        if min(self.draws, self.seeds) < 1:
            raise ValueError("draws and seeds must be at least 1.")


@dataclass(frozen=True)
class Method:
    """A row of the table."""

    settings: Settings
    draws: int | None = None
    single_domain: bool = False
    """Adds a row for each domain, in which that domain alone trains."""
    search: Space | None = None
    """Its part of the study's own space, if there is one."""


@dataclass(frozen=True)
class Study:
    """A method's settings override the common ones, and `overrides` override both."""

    settings: Settings = field(default_factory=dict)
    methods: dict[str, Method] = field(default_factory=dict)
    sweep: Settings = field(default_factory=dict)
    search: Space | None = None
    cyclegan: Settings = field(default_factory=dict)
    """The settings of `idag views`, for the view that is named `cyclegan`."""
    overrides: Settings = field(default_factory=dict)

    def with_algorithms(self, names: list[str]) -> "Study":
        """Makes each a method. Beside one that needs views, the others go without them."""
        common = self.settings | self.overrides
        if not names and self.methods:
            return self
        named: Any = common.get(
            "algorithm", (common.get("frozen") or common.get("label")) and DEFAULT
        )
        if not (names := names or [named] * bool(named)):
            raise InputError("Give --algorithm, once for each method, or [methods] in --config.")
        views, methods = {"views": common.pop("views", ())}, {}
        chosen = [checked_names(common | {"algorithm": name})["algorithm"] for name in names]
        components = {name: _components(common | {"algorithm": name}) for name in chosen}
        specs = {parts.algorithm: name for name, parts in components.items()}
        for spec, name in specs.items():
            parts = components[name]
            viewing = views["views"] and (
                spec.view_loss or parts.solver or not any(s.view_loss for s in specs)
            )
            title = spec.name + ("+views" if viewing and not spec.view_loss else "")
            for key, suffix in (("swad", "+swad"), ("average_from", "+average")):
                title += suffix if common.get(key) and parts.reads(key) else ""
            if title in methods:
                raise InputError(f"Two algorithms are called {spec.name}. Rename one.")
            methods[title] = Method({"algorithm": name} | (views if viewing else {}))
        common.pop("algorithm", None)
        return dataclasses.replace(self, settings=common, methods=methods, overrides={})

    def dealt_out(self) -> "Study":
        """Gives each method the common settings and the searched keys that it reads.

        A key that no method reads is refused.
        """
        methods, common = {}, self.settings | self.overrides
        unread = dict.fromkeys([*common, *(self.search or ())])
        for name, method in self.methods.items():
            settings = self.settings | method.settings | self.overrides
            parts = _components(settings)
            own = {k: v for k, v in settings.items() if parts.reads(k) or k not in common}
            search = self.search and {
                choose(key.replace("-", "_"), parts.kinds, "key"): options
                for key, options in self.search.items()
                if parts.reads(key)
            }
            search = method.search if search is None else search
            methods[name] = dataclasses.replace(method, settings=parts.checked(own), search=search)
            unread = {key: None for key in unread if not parts.reads(key)}
        if unread:
            try:
                parts.checked(unread)
            except InputError as error:
                raise InputError(f"No method here reads {listed(unread)}. {error}") from error
        return dataclasses.replace(self, settings={}, methods=methods, overrides={}, search=None)


def _components(settings: Settings) -> Any:
    settings = checked_names(settings)
    from idag_bench.settings.components import components_of  # It imports JAX.

    return components_of(settings)


def read_shard(text: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)) and int(match[1]) < int(match[2]):
        return int(match[1]), int(match[2])
    raise InputError(f"--shard takes I/N with I from 0 to N−1, such as 0/4, not {text!r}.")


def table_in(tables: Settings, name: str) -> Settings:
    """Takes it out."""
    if not isinstance(table := tables.pop(name, {}), dict):
        raise InputError(f"{name} must be a table, written [{name}].")
    return dict(table)


def _method(table: Settings) -> Method:
    draws, single = table.pop("draws", None), table.pop("single_domain", False)
    draws = None if draws is None else build_config({"draws": draws}, SweepConfig).draws
    return Method(checked_early(flatten(table)), draws, single is True)


def parse_study(tables: Settings) -> Study:
    tables = dict(tables)
    search = flatten(table_in(tables, "search")) if "search" in tables else None
    methods = table_in(tables, "methods")
    return Study(
        methods={name: _method(table_in(methods, name)) for name in list(methods)},
        sweep=checked(table_in(tables, "sweep"), kinds_of(SweepConfig)),
        search=search,
        cyclegan=flatten(table_in(tables, "views_learning")),
        settings=checked_early(flatten(tables)),
    )


def slug(name: str) -> str:
    """A folder's name for any text, which no other text has even where letter case is ignored."""
    plain = re.sub(r"[^a-z0-9+_-]+", "-", name.lower()).strip("-")[:40]
    return (
        plain
        if name and plain == name
        else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    )


@dataclass(frozen=True)
class Trial:
    """One run. With `left_out`, it only helps to choose a draw, and is scored on that domain."""

    method: str
    test_domain: str
    seed: int
    draw: int
    left_out: str | None
    drawn: Settings
    steps: int

    @property
    def folder(self) -> str:
        inner = "" if self.left_out is None else f"-without-{slug(self.left_out)}"
        own = f"seed-{self.seed}-draw-{self.draw}{inner}"
        return f"runs/{slug(self.method)}/{slug(self.test_domain)}/{own}"

    @property
    def cell(self) -> tuple[str, str, int]:
        """Equal for the draws among which a rule selects."""
        return self.method, self.test_domain, self.seed


@dataclass(frozen=True)
class Average(Trial):
    """DiWA's model from a cell's draws. It is the one draw of a method of its own."""

    kind: Diwa
    members: tuple[Trial, ...]

    @classmethod
    def of(cls, members: Sequence[Trial], kind: Diwa) -> "Average":
        method, domain, seed = members[0].cell
        name, *source = method.partition(FROM)
        title, steps = "".join([f"{name}+diwa-{kind}", *source]), max(t.steps for t in members)
        return cls(title, domain, seed, 0, None, {"diwa": kind}, steps, kind, tuple(members))

    @property
    def among(self) -> list[list[int]]:
        """Each draw and its steps. When they change, the average must be made again."""
        return sorted([trial.draw, trial.steps] for trial in self.members)

    @property
    def folder(self) -> str:
        method, domain, seed = self.members[0].cell
        return f"runs/{slug(method)}/{slug(domain)}/seed-{seed}-diwa-{self.kind}"


class Reader:
    """Reads the data, and remembers its last answer. Only the digit sets depend on the seed."""

    def __init__(self, out: Path | None = None) -> None:
        read = functools.partial(read_as_stored, out) if out else read_data
        self._read = functools.lru_cache(maxsize=1)(read)
        self.stored = functools.cache(lambda name: stored_settings(out, slug(name)) if out else {})

    def __call__(self, data: str, options: Options) -> Dataset:
        return self._read(data, dataclasses.replace(options, seed=0))

    def for_run(self, config: RunConfig, settings: Settings) -> Dataset:
        """Defaults may have added options that the data was not read with."""
        options = data_options(settings | {"keep_integers": config.keep_integers})
        seeded = named_set(config.data, options) in DIGIT_SETS
        return (self._read if seeded else self)(settings["data"], options)


def _rows(study: Study, read: Reader) -> Iterator[tuple[str, Method, RunConfig, Dataset]]:
    for name, method in study.dealt_out().methods.items():
        settings = method.settings
        config, dataset = resolve(settings, read, read.stored(name))
        yield name, method, config, dataset
        for domain in dataset.domains if method.single_domain else ():
            own = dataclasses.replace(method, settings=settings | {"train_domains": (domain,)})
            alone = dataclasses.replace(config, train_domains=(domain,))
            yield name + FROM + domain, own, alone, dataset


def _cells(
    sweep: SweepConfig, config: RunConfig, dataset: Dataset
) -> Iterator[tuple[str, str | None, Settings]]:
    """Each test domain, each domain left out for selection, and the run's own roles."""
    named = sweep.test_domains or [name for name in [config.test_domain] if name is not None]
    fixed = [choose(name, dataset.domains, "domain") for name in config.train_domains]
    for name in named or dataset.domains:
        if (tested := choose(name, dataset.domains, "domain")) in fixed:
            continue
        trained, _ = roles(dataset, tested, fixed)
        yield tested, None, {"test_domain": tested}
        for left in trained if sweep.selection == "leave-one-domain-out" else ():
            if in_parts({left: dataset.domains[left]}, Part.TEST):
                raise InputError(
                    f"Leaving {left} out would select on its test rows. Use --selection validation."
                )
            if not (others := tuple(each for each in trained if each != left)):
                raise InputError("Leaving one domain out needs two training domains or more.")
            yield tested, left, {"test_domain": left, "train_domains": others}


def _space(method: Method, base: RunConfig, dataset: Dataset) -> Space:
    """A setting that the user gave is not searched, unless `[search]` names it."""
    if method.search is not None:
        return method.search
    usual = usual_space(base, kind_of_data(base.backbone, base.frozen, dataset))
    return {key: options for key, options in usual.items() if key not in method.settings}


def replanned(
    study: Study, read: Reader, earlier: Sequence[Trial]
) -> Iterator[tuple[Trial, RunConfig]]:
    """Gives the config that this study would have for each of some earlier trials."""
    for name, method, base, dataset in _rows(study, read) if earlier else ():
        for trial in (each for each in earlier if each.method == name):
            drawn = draw(_space(method, base, dataset), trial.seed, trial.draw)
            own = {"test_domain": trial.test_domain, "seed": trial.seed}
            settings = method.settings | base.components.checked(drawn) | own
            yield trial, resolve(settings, lambda *_: dataset, read.stored(name))[0]  # noqa: B023


def trials(study: Study, read: Reader) -> Iterator[tuple[Trial, Settings, RunConfig]]:
    sweep: SweepConfig = build_config(study.sweep, SweepConfig)
    count = 0
    for name, method, base, dataset in _rows(study, read):
        space = _space(method, base, dataset)
        chooses_itself = base.components.solver and not space
        if not (
            base.validation_share or chooses_itself or sweep.selection == "leave-one-domain-out"
        ):
            raise InputError(
                "With a validation_share of 0, a sweep needs --selection leave-one-domain-out."
            )
        draws = 1 if chooses_itself else min(method.draws or sweep.draws, sweep.draws)
        cells = list(_cells(sweep, base, dataset))
        if (count := count + len(cells) * sweep.seeds * draws) > MOST_TRIALS:
            raise InputError(f"A sweep has at most {MOST_TRIALS:,} runs. Lower --draws or --seeds.")
        seeds = range(base.seed, base.seed + sweep.seeds)
        for seed, number, (tested, left, own) in itertools.product(seeds, range(draws), cells):
            drawn = base.components.checked(draw(space, seed, number))
            settings = method.settings | drawn | own | {"seed": seed}
            config, _ = resolve(settings, lambda *_: dataset, read.stored(name))  # noqa: B023
            yield Trial(name, tested, seed, number, left, drawn, config.steps), settings, config
