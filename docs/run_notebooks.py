"""Rewrites the outputs of the notebooks, or of those named: `python docs/run_notebooks.py`."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.font_manager  # noqa: F401 - builds its cache now, so that no cell says it does.
import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# Outputs say nothing of this machine's speed, nor of what it had yet to download.
QUIET = {
    "TQDM_BAR_FORMAT": "{l_bar}{bar:20}| {n_fmt}/{total_fmt}{postfix}",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
}


def executed(path):
    """A copy with new outputs, from a run in an empty folder. An error in a cell is raised."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=120, record_timing=False, coalesce_streams=True)
    # What C libraries write is about this machine, such as its font settings. Python's is kept.
    client.extra_arguments = ["--IPKernelApp.capture_fd_output=False"]
    with TemporaryDirectory() as folder:
        settings = {"IPYTHONDIR": folder, "PYTHONPATH": str(ROOT), **QUIET}
        inherited = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        client.execute(cwd=folder, env=inherited | settings)
    notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(executed(path), path)
