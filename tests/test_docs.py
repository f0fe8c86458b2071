"""The manual's examples run, its links resolve, and what it lists is what the code has."""

import json
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import dlplugins
from dlplugins import Builtins, DLPluginsError
from dlplugins.core.context import Context
from tests.hub import needs_hub, require_hub
from tests.robustness.support import output_of

ROOT = Path(__file__).parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
KINDS = ["Float", "Double", "NDArray"]


def read(page):
    """Its Markdown."""
    text = (ROOT / page).read_text(encoding="utf-8")
    if Path(page).suffix != ".ipynb":
        return text
    cells = (cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")
    return "\n\n".join("".join(cell["source"]) for cell in cells)


def blocks(page, language):
    return [block for block in BLOCK.finditer(read(page)) if block[1] == language]


def rows(page, heading):
    """The cells of the table whose first column has this heading."""
    table = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", read(page), re.MULTILINE)[1]
    return [line[2:-2].split(" | ") for line in table.splitlines()]


def links(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", read(page)))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in target]


def run_examples(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        if needs_hub(block[2]):
            require_hub()  # The blocks before it have run by now.
        padding = "\n" * block.string.count("\n", 0, block.start(2))  # Errors give the page's line.
        exec(compile(padding + block[2], str(page), "exec"), namespace)
    return namespace


def with_names(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def on_its_machine(page):
    return pytest.param(page, marks=[pytest.mark.cuda] * (page.name == "gpu.md"))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@with_names([on_its_machine(page) for page in PAGES if blocks(page, "python")])
def test_examples_run(page):
    run_examples(page)  # They assert what they claim.


@with_names(PAGES)
def test_no_example_escapes_being_run(page):
    text = read(page)
    assert not re.search("```|~~~", BLOCK.sub("", text)), "Start a block at the start of a line."
    assert not {block[1] for block in BLOCK.finditer(text)} & {"py", "python3", "pycon", "ipython"}


@with_names([*PAGES, *NOTEBOOKS, ROOT / "benchmarks" / "README.md"])
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not (anchor and target.is_file()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(target)), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

    assert [link for link in links(page) if not resolves(link)] == []


def test_every_page_and_notebook_is_listed():
    assert {f"docs/{page.name}" for page in DOCS} <= set(links("README.md"))
    assert {f"../notebooks/{each.name}" for each in NOTEBOOKS} <= set(links("docs/jupyter.md"))


@pytest.mark.parametrize("script", ["list_functions.py", "list_plugins.py"])
def test_a_written_list_is_current(script, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    listing = runpy.run_path(str(ROOT / "docs" / script))["LISTING"]
    assert read(listing.page) == listing.updated(), f"Run `python {listing.script}`."


def test_the_readme_lists_every_extra():
    listed = re.findall(r"`(\w+)`", "".join(row[0] for row in rows("README.md", "Extra")))
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    assert sorted(listed) == sorted(extras)


def test_the_table_of_errors_has_each_with_its_bases():
    exported = (getattr(dlplugins, name) for name in dlplugins.__all__)
    errors = [each for each in exported if DLPluginsError in getattr(each, "__mro__", ())[1:]]
    listed = {
        name: set(re.findall(r"(\w+)`", bases))
        for names, bases, _ in rows("docs/layers.md", "Error")
        for name in re.findall(r"`(\w+)`", names)
    }
    assert listed == {
        error.__name__: {base.__name__ for base in error.__bases__} - {"DLPluginsError"}
        for error in errors
    }


def test_the_diagram_is_the_hierarchy_of_the_built_in_plugins():
    (diagram,) = blocks("CONTRIBUTING.md", "mermaid")
    for name, label in re.findall(r'(\w+)\["(.*?)"\]', diagram[2]):
        assert label == name.replace("Kind", "*")
    drawn = set()
    for line in diagram[2].splitlines()[1:]:
        base, kinds, plugin = re.fullmatch(r" +(\w+) -->(?:\|(.+)\|)? (\w+)\S*", line).groups()
        for kind in kinds.split(", ") if kinds else KINDS:
            drawn.add((base.replace("Kind", kind), plugin.replace("Kind", kind)))
    assert drawn == {
        (base.__name__, plugin.__name__)
        for plugin in Builtins.__mro__
        for base in plugin.__bases__
        if base not in (Context, object)
    }


USE_BY_NAME = """
import sys
sys.path.append(sys.argv[1])
from dlplugins import Builtins, Factory, available_plugins

w = Factory(Builtins, "FixedLearningRate").new(fixed_learning_rate=0.25).DoubleWeight(3.0)
(w * w).train()
print("FixedLearningRate" in available_plugins(), w.data)
"""


def test_the_worked_plugin_is_published_as_described(tmp_path):
    (project,) = blocks("CONTRIBUTING.md", "toml")
    (module,) = (b for b in blocks("CONTRIBUTING.md", "python") if "class FixedLearning" in b[2])
    (tmp_path / "pyproject.toml").write_text(project[2])
    (tmp_path / "dlplugins_fixed_rate.py").write_text(module[2])
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", "site", "."], check=True
    )
    assert output_of(USE_BY_NAME, tmp_path / "site") == ["True 1.5"]


IN_PYTORCH = """
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

x, y = torch.randn(64, 4), torch.arange(64) % 3
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
opt = optim.Adam(model.parameters())
"""


def run_column(position, namespace):
    for row in rows("docs/pytorch.md", "To"):
        exec(compile(re.fullmatch("`([^`]+)`", row[position])[1], row[0], "exec"), namespace)
    return namespace


def test_our_side_of_the_pytorch_table_runs():
    found = run_column(2, run_examples(ROOT / "docs" / "pytorch.md"))
    assert (found["hp"].step, found["v"].predict().tolist()) == (1, [1, 0, 0, 0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_pytorchs_side_of_the_table_runs():
    pytest.importorskip("torch")
    exec(IN_PYTORCH, namespace := {})
    assert run_column(1, namespace)["v"].tolist() == [1, 0, 0, 0]
