"""`sweep.domainbed`: lays DomainBed's defaults and search spaces under a row's own settings."""

import functools
from dataclasses import dataclass
from pathlib import Path

from idag_bench.settings.components import RunConfig
from idag_bench.settings.defaults import kind_of_data
from idag_bench.settings.parsing import Settings, flatten, read_toml
from idag_bench.studies.sweeps.search import Space
from idag_bench.studies.sweeps.study import SweepConfig
from idag_data import Dataset

_ABSOLUTE_RATES = (".late_rate", ".discriminator_rate")


@functools.cache
def _tables() -> Settings:
    return read_toml(Path(__file__).with_suffix(".toml"), dict)


@dataclass(frozen=True)
class Published:
    """What the published protocol sets and searches for one row."""

    defaults: Settings
    search: Space
    unsearched: frozenset[str]
    learning_rate: float
    """The row's rate where none is drawn."""

    @classmethod
    def of(cls, config: RunConfig, dataset: Dataset, sweep: SweepConfig) -> "Published":
        places = kind_of_data(config.backbone, config.frozen, dataset), config.data
        methods = [config.algorithm, *["swad"] * config.swad, *["diwa"] * bool(sweep.diwa)]
        names = [*places, *methods, *(f"{m} on {place}" for m in methods for place in places)]
        defaults, search, unsearched = Settings(), Space(), set()
        for table in (_tables().get(name, {}) for name in names):
            defaults |= flatten(table.get("settings", {}))
            weights = table.get("weights", {}).get(config.backbone)
            if weights and config.model.weights == "default":
                defaults["model.weights"] = weights
            search |= flatten(table.get("search", {}))
            unsearched |= set(table.get("unsearched", ()))
        if sweep.selection == "leave-one-domain-out":
            defaults["track_test"] = True
        read = config.components.kinds
        defaults, search = ({k: v for k, v in d.items() if k in read} for d in (defaults, search))
        return cls(defaults, search, frozenset(unsearched), config.learning_rate)

    def space(self, ours: Space) -> Space:
        return {k: v for k, v in (ours | self.search).items() if k not in self.unsearched}

    def settings(self, given: Settings, drawn: Settings) -> Settings:
        """Merges the settings, with the protocol's second rates as multiples of the first."""
        merged = self.defaults | given | drawn
        rate = merged.get("learning_rate", self.learning_rate)
        second = [k for k in self.defaults if k.endswith(_ABSOLUTE_RATES) and k not in given]
        return merged | {key: merged[key] / rate for key in second if rate}
