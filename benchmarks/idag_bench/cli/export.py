"""`idag export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from idag_bench import api
from idag_bench.cli import flags
from idag_bench.cli.finished_runs import open_model
from idag_bench.output.console import show_table

_MOST_SHOWN = 40


def _tensor_rows(role: str, tensors: list[dict[str, Any]]) -> list[list[str]]:
    """Returns the table's rows for the exported file's inputs or outputs."""
    rows = []
    for tensor in tensors[:_MOST_SHOWN]:
        shape = ", ".join(map(str, ["rows", *tensor.get("shape", ())]))
        rows.append([role, tensor["name"], f"{tensor['type']} [{shape}]", tensor["meaning"]])
    if more := len(tensors) - len(rows):
        rows.append([role, "…", "", f"{more:,} more, listed in the file's metadata"])
    return rows


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[
        Path,
        Option(
            help="FILE.onnx for ONNX, which takes a table's raw columns, or FILE.jax for "
            "the format of jax.export, which suits every run.",
            metavar="FILE",
        ),
    ],
    plugin: flags.Plugin = None,
) -> None:
    """Write a run's model as one file, for ONNX Runtime or for JAX alone."""
    from idag_bench.applied.export.writing import write
    from idag_bench.runs.folder import RunFolder

    with api.run_folder(run) as folder:
        RunFolder(folder).check_finished()
        written = write(open_model(folder, plugin), out)
    print(f"Wrote {out} ({written['form']}; {out.stat().st_size:,} bytes).")
    rows = _tensor_rows("input", written["inputs"]) + _tensor_rows("output", written["outputs"])
    show_table(["", "name", "type", "meaning"], rows, text_columns=4)
    if written["classes"]:
        print(f"Classes, in order: {', '.join(written['classes'])}")
