import shutil

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.subset import JoinedSource
from diffusion_policy.datasets.video import Video
from diffusion_policy.errors import DataError
from diffusion_policy.training.frames import load_frames


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(tmp_path / "cache"))


def test_inspecting_and_training_decode_each_frame_once(draft, command, train_tiny, monkeypatch):
    decoded, decode = [], Video._decode
    monkeypatch.setattr(Video, "_decode", lambda self, number: decoded.append(number) or decode(self, number))
    frames = np.tile(np.arange(40, dtype=np.uint8)[:, None, None, None], (1, 16, 160, 3))
    roots = [draft(lengths=(20, 20), name=str(level), frames=frames + level).write() for level in (0, 100)]
    before = [command("inspect", root, "--json").out for root in roots]
    train_tiny(roots, preset="fast", steps=1)
    assert [command("inspect", root, "--json").out for root in roots] == before and '"max": 139' in before[1]
    with JoinedSource([open_source(root) for root in roots]) as joined:
        cached = load_frames(joined, "observation.images.top", (13, 128), in_memory=True).frames
    assert cached[:, 0, 0, 0].tolist() == [*range(40), *range(100, 140)] and len(decoded) == 80


def test_inspecting_needs_no_cache(draft, command, tmp_path):
    (tmp_path / "cache").touch()
    assert '"max": 41' in command("inspect", draft().write(), "--json").out


def test_a_warning_about_the_video_is_given_every_time(draft, command):
    parts = draft()
    del parts.records[3]
    assert ["last 11 frames" in command("inspect", parts.write()).out for _ in range(2)] == [True, True]


def test_a_run_resumes_on_a_copy_but_not_on_other_videos(draft, train_tiny, tmp_path):
    parts = draft("v2.1", lengths=(20, 20))
    run = train_tiny(parts.write(), preset="fast", steps=1)
    copy = shutil.copytree(parts.root, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "README.md").touch()
    assert diffusion_policy.train(copy, out=run.out, resume=True).steps == 1
    list(parts.videos.values())[1]["frames"][7] += 1
    with pytest.raises(DataError, match="not the data that the run"):
        diffusion_policy.train(parts.write(), out=run.out, resume=True)
