"""Writes docs/settings.md from the config dataclasses, their docstrings and the algorithms' specs.

Run it as `python docs/reference/write_settings.py`.
"""

import ast
import dataclasses
import inspect
import itertools
import re
import textwrap
import tomllib
import typing
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from idag_bench.runs.views.learning import SMALL_FOR_PHOTOS, ViewsConfig
from idag_bench.settings import config as run
from idag_bench.settings.components import components_of
from idag_bench.settings.parsing import flatten
from idag_bench.settings.registry import ALGORITHMS, BASELINES
from idag_bench.studies.sweeps.study import SweepConfig
from idag_jax.core.spec import FROZEN_BOTTLENECK, KINDS_OF_DATA, Component
from rice_jax.cyclegan import CycleGanConfig

PAGE = Path(__file__).parents[1] / "settings.md"
INTRODUCTION = """\
<!-- Written by docs/reference/write_settings.py. Edit the docstrings, and run that again. -->

# Settings

This page lists every key that `--set KEY=VALUE` and a `--config` file take.
[Training](training.md#settings) shows how to give them.

The data [changes some defaults](#defaults-for-each-kind-of-data). There are four kinds: `table`,
`images` for a network that trains from scratch, `frozen` for frozen features, and `fine-tuned`.
The column "searched" has what [a sweep draws](studies.md#the-search)."""
DATA_DEFAULTS = """\
These replace the defaults above. A named set's row applies on top of its kind's row. `benchmark`
stands for the [image benchmarks](your-data.md#image-benchmarks), and `solved` for `auto`,
`linear-probe` and `zero-shot`."""


def descriptions(config: type) -> dict[str, str]:
    """Returns each field's description: from `Attributes:`, or the string under the field."""
    texts = {}
    for base in filter(dataclasses.is_dataclass, reversed(config.__mro__)):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for field, following in itertools.pairwise(definition.body):
            match field, following:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    texts[name] = text
        docstring = ast.get_docstring(definition) or ""
        if section := re.search(r"^Attributes:\n((?: .*\n?)+)", docstring, re.MULTILINE):
            texts |= re.findall(r"^ {4}(\w+): (.*(?:\n {5,}.*)*)", section[1], re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in texts.items()}


def as_typed(value: Any) -> str:
    """Returns a value as one types it after `--set`."""
    if callable(value):
        return "set from the length of an epoch"
    if value is None or value in ("", (), []):
        return "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(as_typed, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:g}")
    return f"`{value}`" if isinstance(value, str) else str(value)


def assignment(key: str, value: Any) -> str:
    return f"`{key}={re.sub('[` ]', '', as_typed(value))}`"


def by_kind(values: Mapping[str, Any], name: str) -> list[str]:
    """Returns a field's entries in a spec's `defaults` or `search`: the common one comes first."""
    kinds_with: dict[str, list[str]] = {}
    for kind in KINDS_OF_DATA:
        if name in values.get(kind, {}):
            kinds_with.setdefault(as_typed(values[kind][name]), []).append(kind)
    common = [as_typed(values[name])] if name in values else []
    return common + [f"{', '.join(kinds)}: {value}" for value, kinds in kinds_with.items()]


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Returns a Markdown table, without its empty columns."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = list(zip(*columns, strict=True))
    lines.insert(1, ("---",) * len(columns))
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def rows_of(config: type, prefix: str = "", part: Component | None = None) -> dict[str, list[str]]:
    """Returns each field's key, default, search space and meaning, by the field's name."""
    texts, types, rows = descriptions(config), typing.get_type_hints(config), {}
    for field in dataclasses.fields(config):
        name = field.name
        if field.default is dataclasses.MISSING or (part and name not in part.fields):
            continue
        defaults = by_kind(part.defaults if part else {}, name)
        if not (part and name in part.defaults):
            defaults.insert(0, as_typed(field.default))
        search = by_kind(part.search if part else {}, name)
        meaning = texts.get(name, "")
        for option in (types[name], *typing.get_args(types[name])):
            words = typing.get_args(option) if typing.get_origin(option) is typing.Literal else ()
            if not all(f'"{word}"' in meaning for word in words):
                meaning += f" Takes {as_typed(words)}."
        rows[name] = [f"`{prefix}{name}`", "; ".join(defaults), "; ".join(search), meaning.strip()]
    return rows


def settings_table(rows: Iterable[list[str]]) -> str:
    return table(["key", "default", "searched", "meaning"], rows)


def rows_of_part(part: Component) -> dict[str, list[str]]:
    return rows_of(part.config, f"{part.section}.", part)


def differences(part: Component, model: Component) -> dict[str, list[str]]:
    """Returns the part's rows, without the fields that it shares unchanged with `model`."""
    shared = rows_of_part(model)
    rows = rows_of_part(part).items()
    return {name: row for name, row in rows if row[1:3] != shared.get(name, [])[1:3]}


def run_sections() -> Iterable[str]:
    stages = {
        "Data": run.DataSettings,
        "Optimiser": run.OptimizerSettings,
        "Training loop": run.LoopSettings,
        "Memory": run.MemorySettings,
    }
    others = rows_of(run.RunSettings)
    by_stage = {
        title: [others.pop(field.name) for field in dataclasses.fields(stage)]
        for title, stage in stages.items()
    }
    parts = components_of({"algorithm": "erm"})
    yield "## Model"
    yield settings_table([*others.values(), *rows_of_part(parts.backbone).values()])
    for title, rows in by_stage.items():
        yield f"## {title}"
        yield settings_table(rows)
    yield "## SWAD"
    yield settings_table(rows_of_part(parts.all[-1]).values())


def run_defaults(spec: Component) -> Iterable[str]:
    """Yields a sentence for each of the other settings that an algorithm changes."""
    for key, value in getattr(spec, "run_defaults", {}).items():
        if key in KINDS_OF_DATA:
            yield f"When `{key}`, it sets {', '.join(assignment(*item) for item in value.items())}."
        else:
            yield f"It sets {assignment(key, value)}."


def algorithm_sections() -> Iterable[str]:
    """Yields a section for each algorithm but the baselines. Shared keys are listed once."""
    erm = components_of({"algorithm": "erm"}).algorithm
    listed = {erm.section: erm}
    yield "## Algorithms"
    for name in (name for name in ALGORITHMS if name not in BASELINES):
        components = components_of({"algorithm": name})
        notes, rows = [], []
        for part in (part for part in (components.algorithm, components.view_loss) if part):
            if not part.fields:
                notes.append("It has no settings.")
            elif earlier := listed.get(part.section):
                unread = [f"`{field}`" for field in earlier.fields if field not in part.fields]
                exceptions = f", except {', '.join(unread)}" if unread else ""
                notes.append(f"It reads the `{part.section}.*` keys{exceptions}.")
                rows += differences(part, earlier).values()
            else:
                listed[part.section] = part
                rows += rows_of_part(part).values()
        notes += run_defaults(components.algorithm)
        yield f"### `{name}`"
        yield " ".join(notes)
        yield settings_table(rows) if rows else ""


def baseline_section() -> Iterable[str]:
    specs = {name: components_of({"algorithm": name}).algorithm for name in BASELINES}
    rows, with_bottleneck = list(rows_of_part(specs["erm"]).values()), []
    for name, spec in specs.items():
        own_rows = differences(spec, specs["erm"])
        if spec.defaults == {"frozen": {"bottleneck": FROZEN_BOTTLENECK}}:
            with_bottleneck.append(name)
            del own_rows["bottleneck"]
        rows += own_rows.values()
    yield "## Baselines"
    yield (
        "Every baseline also has ERM's keys under its own name, as in `irm.bottleneck`. On frozen "
        f"features, `bottleneck` is {FROZEN_BOTTLENECK} for {as_typed(with_bottleneck)}."
    )
    yield settings_table(rows)


def command_sections() -> Iterable[str]:
    defaults = resources.files("idag_bench.settings").joinpath("defaults.toml").read_text("utf-8")
    by_data: dict[str, list[str]] = {}
    for data, values in tomllib.loads(defaults).items():
        kinds = {f"{data}, {kind}": values[kind] for kind in KINDS_OF_DATA if kind in values}
        for title, settings in (kinds or {data: values}).items():
            by_data[title] = [assignment(*item) for item in flatten(settings).items()]
    yield "## Defaults for each kind of data"
    yield DATA_DEFAULTS
    yield table(["data", "defaults"], ([data, ", ".join(keys)] for data, keys in by_data.items()))
    yield "## `idag sweep`"
    yield "These go under `[sweep]` in [a study's file](studies.md#a-study-in-a-file)."
    yield settings_table(rows_of(SweepConfig).values())
    yield "## `idag views`"
    yield "[Learned views](training.md#learned-views) have these defaults with `--size paper`."
    cyclegan = rows_of(CycleGanConfig, "cyclegan.")
    yield settings_table([*rows_of(ViewsConfig).values(), *cyclegan.values()])
    small = dataclasses.asdict(CycleGanConfig.small()).items()
    changed = [assignment(key, v) for key, v in small if v != getattr(CycleGanConfig, key)]
    yield f"`--size small` changes these `cyclegan.*` keys: {', '.join(changed)}."
    for_photos = ", ".join(assignment(*item) for item in SMALL_FOR_PHOTOS.items())
    yield f"On image files it also sets {for_photos}."


def page() -> str:
    parts = [INTRODUCTION, *run_sections(), *algorithm_sections()]
    parts += [*baseline_section(), *command_sections()]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
