import hashlib
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from shutil import make_archive

import numpy as np
import pytest

from diffusion_policy.datasets.download import digest, fetch_zarr
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.errors import DataError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.server.status is None:
            return
        self.send_response(self.server.status)
        self.send_header("Content-Length", len(self.server.body) + self.server.withheld)
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(save, columns, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save(columns, name="top/pusht/demos.zarr")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body = Path(make_archive(tmp_path / "served", "zip", tmp_path / "top")).read_bytes()
        server.status, server.withheld, server.requests = 200, 0, 0
        server.url = f"http://127.0.0.1:{server.server_port}/pusht.zip"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_it_downloads_once_and_verifies_before_naming(server, tmp_path, monkeypatch, caplog, capsys):
    path, verified = tmp_path / "cache/pusht.zip", []
    monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(path.parent))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    caplog.set_level(logging.INFO, "diffusion_policy")
    for _ in range(2):
        assert fetch_zarr(server.url, "pusht.zip", lambda data: verified.append((data.steps, path.exists()))) == path
    assert (server.requests, verified) == (1, [(12, False)])
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == server.body
    assert caplog.text.count(server.url) == 1
    printed = capsys.readouterr()
    assert "100%" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"status": None}, "connection failed"),
        ({"status": 404}, "answered 404"),
        ({"withheld": 1000, "body": b"PK\3\4"}, "cut off"),
        ({"body": b"PK\3\4"}, "cut off"),
        ({"body": b"<html>Sign in</html>"}, "not a zip"),
        ({"body": b"PK\5\6" + bytes(18)}, "failed verification.*not a zarr"),
        ({}, "failed verification.*other arrays"),
    ],
)
def test_a_failure_names_the_remedy_and_leaves_nothing(server, tmp_path, fault, cause):
    def refuse(source):
        raise DataError("It holds other arrays.")

    vars(server).update(fault)
    with pytest.raises(DataError, match=f"{cause}.*by hand and pass --data PATH"):
        fetch_zarr(server.url, "pusht.zip", refuse, tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_a_cache_that_cannot_be_written(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="Set DIFFUSION_POLICY_CACHE"):
        fetch_zarr(server.url, "pusht.zip", print, tmp_path / "file")


def test_the_digest_is_of_the_values_not_of_their_storage(save, columns, monkeypatch):
    monkeypatch.setattr("diffusion_policy.datasets.source.BLOCK_BYTES", 1)
    content = np.array([5, 9, 12], "<i8").tobytes() + columns["action"].tobytes() + columns["img"].tobytes()
    recoded = {"action": columns["action"].astype(float), "img": columns["img"].transpose(0, 3, 1, 2) / 255}
    for path in (save(columns), save(recoded, name="recoded", zarr_format=3, rows=5)):
        with open_source(path) as source:
            assert digest(source, ["action", "img"]) == hashlib.sha256(content).hexdigest()
