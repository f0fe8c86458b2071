"""The notebooks run cleanly, and are committed with outputs that suit any reader."""

import json
import os
import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tests.hub import needs_hub

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "run_notebooks.py"))
each_notebook = pytest.mark.parametrize("path", SCRIPT["NOTEBOOKS"], ids=lambda path: path.stem)

MACHINE_PATH = re.compile(r"/(tmp|root|work|home|usr|var|Users)/|[A-Z]:\\\\[A-Z]|site-packages")
TIMING = re.compile(r"batch/s|s/batch|\d (us|ms)\b")


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def complaints(notebook):
    """Errors, and standard error. A cell tagged `stderr` may log there, but may not warn."""
    found = []
    for cell in code_cells(notebook):
        may_log = "stderr" in cell.metadata.get("tags", [])
        for output in cell.outputs:
            if output.output_type == "error":
                found.append(output.evalue)
            elif output.get("name") == "stderr" and (not may_log or "Warning" in output.text):
                found.append(output.text)
    return found


def kinds_of_output(notebook):
    return [
        sorted(kind for output in cell.outputs for kind in output.get("data") or [output.name])
        for cell in code_cells(notebook)
    ]


@each_notebook
def test_it_runs_cleanly_and_shows_what_was_committed(path):
    if needs_hub(path.read_text(encoding="utf-8")) and not os.environ.get("DLPLUGINS_HUB"):
        pytest.skip("It downloads models and trains for a minute. `make test-hub` runs it.")
    fresh = SCRIPT["executed"](path)
    assert complaints(fresh) == []
    assert kinds_of_output(fresh) == kinds_of_output(nbformat.read(path, as_version=4))


@each_notebook
def test_it_is_committed_run_in_order_small_and_free_of_this_machine(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert complaints(notebook) == []
    assert path.stat().st_size < 150_000
    assert not any("execution" in cell.metadata for cell in cells)
    text = re.sub(r'"image/png": "[^"]*"', "", json.dumps(notebook))
    assert MACHINE_PATH.findall(text) + TIMING.findall(text) == []


def test_a_warning_is_noticed_even_where_logging_is_allowed(tmp_path):
    cells = [
        new_code_cell("import sys, warnings\nprint('a log', file=sys.stderr)"),
        new_code_cell("print('allowed', file=sys.stderr)", metadata={"tags": ["stderr"]}),
        new_code_cell("warnings.warn('beware')", metadata={"tags": ["stderr"]}),
    ]
    nbformat.write(new_notebook(cells=cells), tmp_path / "noisy.ipynb")
    log, warning = complaints(SCRIPT["executed"](tmp_path / "noisy.ipynb"))
    assert (log, "UserWarning: beware" in warning) == ("a log\n", True)
