"""What the hosts of a job must have in common before they train a run."""

from idag_bench.runs.data import RunData
from idag_bench.runs.folder import versions
from idag_bench.settings.components import RunConfig
from idag_bench.settings.parsing import flatten

_PATHS = {"data", "data_dir", "views", "model.weights"}  # Their contents are compared instead.


def common_to_hosts(config: RunConfig, data: RunData) -> dict[str, object]:
    """Describes a run for `hosts.check_same`. Each host may keep the files where it likes."""
    settings = {key: value for key, value in flatten(config.tables()).items() if key not in _PATHS}
    for role, plugin in config.components.plugins.items():
        settings[role] = plugin.name, plugin.digest and plugin.digest[:16]
    return {
        "the digest of the examples and labels": data.facts["data_fingerprint"][:16],
        "the number of examples": sum(map(len, data.dataset.domains.values())),
        "the digest of the views": (data.facts["views_fingerprint"] or "")[:16],
        **settings,
        **{f"the version of {name}": v for name, v in versions().items() if name != "python"},
    }
