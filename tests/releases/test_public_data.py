"""Recording, reading, converting and downloading datasets still work as version 0.1.0 documents them."""

import hashlib
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import UserError

pytestmark = pytest.mark.usefixtures("blank_plots")


def test_a_recording_is_read_converted_and_inspected(run):
    frame = np.arange(8 * 8 * 3, dtype=np.uint8).reshape(8, 8, 3)
    with diffusion_policy.EpisodeWriter("demos.zarr", fps=10, source="scripted") as writer:
        for length, keep in [(3, True), (9, False), (2, True)]:
            for step in range(length):
                writer.add({"wrist": frame, "joints": [step, 1.0], "reward": 0.0, "action": [step / 2]})
            writer.end_episode() if keep else writer.discard_episode()
        assert writer.episodes == 2
    run("convert", "demos.zarr", "copy.zarr.zip")
    with diffusion_policy.open_data("copy.zarr.zip") as source:
        assert (source.episode_ends.tolist(), source.steps, source.fps) == ([3, 5], 5, 10)
        assert (list(source.action_keys), list(source.bookkeeping)) == (["action"], ["reward"])
        assert source.validation_episodes is None and not source.warnings and source.signature()
        column = source.columns["wrist"]
        assert (column.kind, column.shape, column.names) == ("image", (8, 8, 3), None)
        assert source.read_all("action").ravel().tolist() == [0, 0.5, 1, 0, 0.5]
        assert source.read_stored("joints", 0, 1).dtype == np.float64 and source.path.name == "copy.zarr.zip"
        assert all((source.read("wrist", *block) == frame).all() for block in source.blocks("wrist"))
    summary = json.loads(run("inspect", "demos.zarr", "--json", "--out", "pictures").out)
    assert [summary[key] for key in ("episodes", "steps", "source", "action")] == [2, 5, "scripted", "action"]
    assert summary["lengths"] and "wrist" in summary["features"] and summary["warnings"]
    assert len(list(Path("pictures").iterdir())) >= 3


def test_a_policys_rollouts_are_recorded_like_the_bundled_ones(run, read_json):
    run("record", "--policy", "pusht-state-improved", "--episodes", 1, "--out", "rollouts.zarr")
    with diffusion_policy.open_data("rollouts.zarr") as ours, diffusion_policy.open_data("pusht-bundled") as bundled:
        assert len(ours.episode_ends) == 1 and ours.columns.keys() == bundled.columns.keys()
    assert read_json("rollouts.zarr/.zattrs")["source"] == "policy rollouts"


def test_the_writer_the_download_and_their_errors(tmp_path, monkeypatch):
    from diffusion_policy.datasets.download import digest, fetch_zarr
    from diffusion_policy.datasets.writer import write_episodes

    episodes, digests = [{"action": np.ones((3, 2))}], []
    write_episodes(tmp_path / "demos.zarr.zip", episodes, attributes={"robot": "arm"})
    with pytest.raises(UserError) as refusal:
        write_episodes(tmp_path / "demos.zarr.zip", episodes, attributes={})
    assert "OutputError" in [kind.__name__ for kind in refusal.type.__mro__]
    with pytest.raises(UserError) as refusal:
        diffusion_policy.open_data(tmp_path / "missing.zarr")
    assert "DataError" in [kind.__name__ for kind in refusal.type.__mro__]

    monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(tmp_path / "cache"))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/demos.zarr.zip"
        path = fetch_zarr(url, "mine.zarr.zip", lambda source: digests.append(digest(source, ("action",))))
    assert path == tmp_path / "cache/mine.zarr.zip"
    assert digests == [hashlib.sha256(np.int64([3]).tobytes() + np.ones(6, np.float32).tobytes()).hexdigest()]
