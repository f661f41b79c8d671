import functools

import pytest

from idag_bench.settings.model import ModelSettings

_build_once = functools.cache(ModelSettings.build)


@pytest.fixture(autouse=True)
def shared_algorithms(monkeypatch):
    """Gives equal settings the same algorithm in every sweep, so that its step is traced once."""
    monkeypatch.setattr(ModelSettings, "build", _build_once)
