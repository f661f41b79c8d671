"""MkDocs hooks: the README is the front page, and the reference lists each `__all__`."""

import importlib
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_TOP_LEVEL_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


class Examples(griffe.Extension):
    """Renames `Example:` to `Examples:`, the only heading under which `>>>` is shown as code."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the README and the changelog as pages, with their links made relative to docs/."""
    for name, page in _TOP_LEVEL_PAGES.items():
        text = Path(config.config_file_path).with_name(name).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    return files


def _entries(match: re.Match[str]) -> str:
    package = importlib.import_module(match[1])
    public = [getattr(package, name) for name in sorted(package.__all__, key=str.lower)]
    defined = [each for each in public if hasattr(each, "__qualname__")]  # No module or spec.
    return "\n\n".join(f"::: {each.__module__}.{each.__qualname__}" for each in defined)


def on_page_markdown(markdown: str, **_: object) -> str:
    """Expands `<!-- all: PACKAGE -->`, and points links to top-level files at their pages.

    Each name is given where it is defined. To mkdocstrings, `idag_jax.dag.acyclicity` would mean
    the module and not the function.
    """
    markdown = re.sub(r"<!-- all: (\S+) -->", _entries, markdown)
    for name, page in _TOP_LEVEL_PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{name}", f"]({page}", markdown)
    return markdown
