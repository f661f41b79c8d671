"""The manual's examples run, and its tables keep up with the code."""

import re
import runpy
import shlex

import pytest

from idag_bench.settings.components import components_of
from idag_bench.settings.registry import ALGORITHMS, BASELINES
from tests.support import ROOT, TINY_GAN, sets, write_hospitals, write_pictures

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SETTINGS = ROOT / "docs" / "settings.md"
WRITE_SETTINGS = "docs/reference/write_settings.py"
SHORT = {
    "train": sets(steps=2, batch_size=2, image_size=32),
    "sweep": ["--steps=2", "--draws=1", "--seeds=1", "--test-domain=sketch", "--set=image_size=32"],
    "views": ["--steps=2", *sets(**TINY_GAN)],
    "discover": ["--bootstrap", "2"],
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = [shlex.split(line, comments=True) for line in lines if line.startswith("idag ")]
    tested_apart = {"demo", "bench", "reproduce", "--distributed", "--coordinator"}
    return [each[1:] for each in words if not tested_apart & set(each)]


@pytest.fixture
def workspace(tmp_path, monkeypatch, mnist_dir, tiny_backbones):
    """A folder with small stand-ins for the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mnist").symlink_to(mnist_dir)
    write_pictures(tmp_path / "pictures")
    write_hospitals(tmp_path / "heart-disease.csv")
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") or commands(page)],
    ids=lambda p: p.name,
)
@pytest.mark.slow
def test_examples_run(page, workspace, idag):
    for block in [*blocks(page, "toml"), *(b for b in blocks(page, "python") if b[0] == "#")]:
        (workspace / block.split()[1]).write_text(block)
    for command in commands(page):
        outcome = idag(*command, *SHORT.get(command[0], []))
        assert outcome.code == 0, outcome.err
    exec(compile("".join(blocks(page, "python")), page.name, "exec"), {"__name__": "example"})


def test_every_setting_is_documented():
    keys = {key for name in ALGORITHMS for key in components_of({"algorithm": name}).kinds}
    listed = set(re.findall(r"^\| `([\w.]+)`", SETTINGS.read_text(), re.MULTILINE))
    inherited = (".supervised_weight", ".bottleneck")
    assert [key for key in keys - listed if not key.endswith(inherited)] == []


def test_the_settings_page_is_up_to_date():
    expected = runpy.run_path(str(ROOT / WRITE_SETTINGS))["page"]()
    assert SETTINGS.read_text() == expected, f"docs/settings.md is stale: python {WRITE_SETTINGS}"


def test_every_algorithm_is_described():
    baselines, others = (
        (ROOT / "docs" / name).read_text() for name in ("methods.md", "choosing.md")
    )
    for name in ALGORITHMS:
        assert f"`{name}`" in (baselines if name in BASELINES else others)


def test_the_readme_lists_the_pages_in_the_order_of_the_site():
    manual = (ROOT / "README.md").read_text().partition("## Manual")[2]
    listed = re.findall(r"^\| \[.*\]\(docs/(\S+)\)", manual, re.MULTILINE)
    assert listed == re.findall(r"^ +- (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_cited_source_paths_exist(page):
    paths = re.findall(r"`((?:idag_jax|rice_jax|benchmarks|data|docs)/[\w/.]+)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
