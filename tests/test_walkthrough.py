import os
import re
import subprocess
import sys
import sysconfig
import threading
import venv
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
    settings.source += "\nPRACTICE_MINUTES, ARM = 0.05, None"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert "Using pusht-bundled: rollouts of our own policy" in text
    assert (kinds.count("image/png"), kinds.count("image/gif")) == (6 + 3 * train, 1)
    assert sum("<video" in output.get("data", {}).get("text/html", "") for output in outputs) == 2
    assert (tmp_path / "runs/fast").exists() == train
    assert train or float(re.search(r"score (\S+) \(95%", text)[1]) > 0.9


def install_as_the_notebook_does(folder, source):
    """Its first cells, in an empty folder and environment. That borrows pip and the build tools, and gets no others."""
    venv.create(folder / "env")
    paths = sysconfig.get_paths("venv", {"base": folder / "env", "platbase": folder / "env"})
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    settings, install = (cell.source for cell in nbformat.read(NOTEBOOK, 4).cells[1:3])
    program = f"{settings}\nSOURCE = {source!r}\n{install}\nimport pusht_data\nprint(pusht_data.DEMONSTRATIONS)"
    # pip reads the last of these the other way round: 0 turns the isolation off.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_IGNORE_INSTALLED": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    (folder / "content").mkdir(exist_ok=True)
    words, env = [Path(paths["scripts"], "python"), "-c", program], os.environ | offline | {"PYTHONPATH": ""}
    return subprocess.run(words, cwd=folder / "content", env=env, capture_output=True, text=True)


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_the_first_cells_install_from_a_git_url_or_an_uploaded_wheel(tmp_path, source):
    checkout = NOTEBOOK.parents[1]
    if source == "wheel":
        build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path / "content"]
        subprocess.run(build, cwd=checkout, check=True, capture_output=True)
    elif not (checkout / ".git").exists():
        pytest.skip("needs a git clone")
    done = install_as_the_notebook_does(tmp_path, f"git+{checkout.as_uri()}" if source == "git" else "")
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.strip()).is_relative_to(tmp_path / "env") and Path(done.stdout.strip()).is_file()


@pytest.mark.parametrize(("source", "said"), [("", "Set SOURCE above"), ("./lost.whl", "pip could not install")])
def test_the_first_cells_say_why_they_cannot_install(tmp_path, source, said):
    assert said in install_as_the_notebook_does(tmp_path, source).stderr.rpartition("RuntimeError: ")[2]
