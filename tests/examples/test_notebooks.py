"""The notebooks assert what they claim, so running them is the test."""

import json

import nbformat
import needs
import pytest
from nbclient import NotebookClient
from paths import ROOT

pytestmark = pytest.mark.system

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def has_plot(notebook):
    return any("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_committed_with_its_outputs_and_still_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert has_plot(notebook)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert "Skipped:" not in json.dumps(outputs(notebook))

    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    assert has_plot(notebook)
    for output in outputs(notebook):
        if "Skipped:" in output.get("text", ""):
            needs.missing(f"All ran but one part. {output.text}")
