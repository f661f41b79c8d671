"""MkDocs hooks: the README is the front page, and the reference lists each `__all__`."""

import importlib
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


class Examples(griffe.Extension):
    """Renames `Example:` to `Examples:`, the only heading under which `>>>` is shown as code."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the README as the front page, with its links made relative to docs/."""
    readme = Path(config.config_file_path).with_name("README.md").read_text(encoding="utf-8")
    front = File.generated(config, "index.md", content=readme.replace("](docs/", "]("))
    return Files([front, *files])


def _entries(match: re.Match[str]) -> str:
    package = importlib.import_module(match[1])
    public = [getattr(package, name) for name in sorted(package.__all__, key=str.lower)]
    defined = [each for each in public if hasattr(each, "__qualname__")]  # No module or spec.
    return "\n\n".join(f"::: {each.__module__}.{each.__qualname__}" for each in defined)


def on_page_markdown(markdown: str, **_: object) -> str:
    """Expands `<!-- all: PACKAGE -->`, and points links to the README at the front page.

    Each name is given where it is defined. To mkdocstrings, `idag_jax.dag.acyclicity` would mean
    the module and not the function.
    """
    markdown = re.sub(r"<!-- all: (\S+) -->", _entries, markdown)
    return markdown.replace("../README.md", "index.md")
