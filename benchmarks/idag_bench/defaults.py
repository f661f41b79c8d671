"""Fills in what a user left unsaid, with settings that suit the data."""

from idag_bench.catalog import ALGORITHMS, BACKBONES
from idag_bench.config import RunConfig, Settings, build_config
from idag_data.errors import InputError, choose

_PALETTE: Settings = {
    "backbone": "convnet",
    "batch_size": 32,
    "learning_rate": 3e-3,
    "rice.consistency_weight": 0.25,
}
_BY_DATA: dict[str, Settings] = {
    "colored-mnist": {"backbone": "mlp", "idag.max_penalty": 1e8},
    "palette-mnist": _PALETTE | {"steps": 4000, "decay_steps": 4000, "validate_every": 500},
    "palette-digits": _PALETTE | {"steps": 600, "decay_steps": 600, "validate_every": 100},
    "rotated-mnist": {"backbone": "convnet", "batch_size": 16, "learning_rate": 3e-3}
    | {"steps": 3000, "decay_steps": 3000, "validate_every": 500},
}


def resolve(settings: Settings) -> RunConfig:
    """The user's settings over the data's defaults, with every name checked."""
    for key in ("data", "algorithm"):
        if key not in settings:
            raise InputError(f"Give --{key}, or set {key} in the --config file.")
    data = choose(settings["data"], _BY_DATA, "data set")
    settings = _BY_DATA[data] | settings
    names = {
        "data": data,
        "algorithm": choose(settings["algorithm"], ALGORITHMS, "algorithm"),
        "backbone": choose(settings["backbone"], BACKBONES, "backbone"),
    }
    return build_config(settings | names)
