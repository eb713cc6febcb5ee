import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "notebooks/walkthrough.ipynb"


@pytest.fixture
def no_download(monkeypatch, tmp_path):
    """A server that answers every request with an error."""
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("DIFFUSION_POLICY_PUSHT_URL", f"http://127.0.0.1:{server.server_port}/pusht.zip")
        monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


@pytest.mark.parametrize("train", [True, False])
def test_the_walkthrough_runs_offline_from_top_to_bottom(tmp_path, no_download, train):
    notebook = nbformat.read(NOTEBOOK, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    settings.source += f"\nSOURCE, TRAIN, LOOP_STEPS, MINUTES, EPISODES = 'unused', {train}, 30, 0.15, 4"
    settings.source += "\nPRACTICE_MINUTES = 0.05"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert "Using pusht-bundled: rollouts of our own policy" in text
    assert (kinds.count("image/png"), kinds.count("image/gif")) == (6 + 3 * train, 1)
    assert sum("<video" in output.get("data", {}).get("text/html", "") for output in outputs) == 2
    assert (tmp_path / "runs/fast").exists() == train
    assert train or float(re.search(r"score (\S+) \(95%", text)[1]) > 0.9
