"""Hosts compare their data and settings. This process stands in for each host in turn."""

from pathlib import Path

import numpy as np
import pytest

from idag_bench import api
from idag_bench.runs.across_hosts import common_to_hosts
from idag_bench.runs.preparing import Workspace
from idag_jax.training import hosts

X = np.random.default_rng(0).normal(size=(60, 2))
ARRAYS = {"x": X, "y": X[:, 0] > 0, "domain": np.arange(60) % 2}


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def described(name, arrays, **options):
        np.savez(path := tmp_path / name, **ARRAYS | arrays)
        options = {"data": str(path), "algorithm": "erm"} | options
        config, dataset = api._resolve_run(options, Path(tmp_path, "run"), None, ())
        facts = common_to_hosts(config, Workspace().split(config, dataset))
        return {key: repr(value) for key, value in facts.items()}

    def run(arrays, **options):
        both = [described("here.npz", {}), described("there.npz", arrays, **options)]
        monkeypatch.setattr(hosts.jax, "process_count", lambda: 2)
        monkeypatch.setattr(hosts, "all_gather", lambda _: both)
        hosts.check_same(dict)

    return run


def test_hosts_may_keep_the_same_data_at_other_paths(compare):
    compare({})


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        ({name: rows[::-1] for name, rows in ARRAYS.items()}, {}, "digest of the examples"),
        ({"y": np.arange(60) % 3}, {}, "digest of the examples and labels"),
        ({}, {"seed": 1}, "seed is 0 in process 0 and 1 in process 1"),
        ({}, {"steps": 7}, "steps is .* and 7 in process 1"),
    ],
)
def test_any_other_difference_is_named(compare, arrays, options, cause):
    with pytest.raises(hosts.HostsDifferError, match=cause):
        compare(arrays, **options)
