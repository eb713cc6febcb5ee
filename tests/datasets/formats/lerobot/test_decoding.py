"""Training that begins while its videos are still being decoded."""

import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import diffusion_policy
from diffusion_policy.datasets.decoding import Decoder
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.video import Video
from diffusion_policy.errors import DataError
from diffusion_policy.models.layers.images import resize_array
from diffusion_policy.training.learner import Learner

LENGTHS = (60,) * 4
FRAMES = np.random.default_rng(0).integers(256, size=(sum(LENGTHS), 16, 32, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def in_background(tmp_path, monkeypatch, blank_plots):
    monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("diffusion_policy.training.data.FEWEST_FRAMES_IN_BACKGROUND", 1)


@pytest.fixture
def stalled(monkeypatch):
    """No background thread runs, so only what a reader asks for is decoded. Gives the frames left at each update."""
    left, update = [], Learner.update
    monkeypatch.setattr("diffusion_policy.datasets.decoding.MOST_THREADS", 0)
    monkeypatch.setattr(
        Learner, "update", lambda self, *at: left.append(self.data.decoder.rows_left) or update(self, *at)
    )
    monkeypatch.setattr("diffusion_policy.datasets.video.Clip.group_starts", lambda clip: np.arange(len(clip.numbers)))
    return left


@pytest.fixture
def decoded(monkeypatch):
    numbers, decode = [], Video._decode
    monkeypatch.setattr(Video, "_decode", lambda self, number: numbers.append(number) or decode(self, number))
    return numbers


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_any_order_of_reading_gives_the_readers_frames_and_decodes_each_once(lerobot_folder, decoded, version):
    with open_source(lerobot_folder(version)[0]) as source:
        expected = resize_array(source.read_all("observation.image"), (32, 40))
        decoded.clear()
        with Decoder(resize_array, 4) as decoder:
            frames = decoder.add(source, "observation.image", (32, 40))
            for rows in np.random.default_rng(0).permutation(source.steps).reshape(-1, 3):
                frames.read(rows, out := np.empty((3, 32, 40, 3), np.uint8))
                assert_array_equal(out, expected[rows])
    assert len(decoded) == source.steps and "decoder" not in [each.name for each in threading.enumerate()]


def test_other_episodes_and_smaller_sizes_share_one_decoding(draft, command, train_tiny, decoded):
    root = draft(lengths=(20,) * 3, frames=FRAMES[:60].repeat(2, 1).repeat(8, 2)).write()
    assert command("inspect", root, "--episodes", "0-1").status == 0 and len(decoded) == 40
    train_tiny(root, preset="fast", skip_episodes=0, image_size=160, steps=1)
    train_tiny(root, preset="fast", image_size=192, steps=1)
    assert len(decoded) == 60


def test_a_budget_in_steps_gives_the_same_policy_however_much_was_decoded(draft, train_tiny, stalled):
    root = draft(lengths=LENGTHS, frames=FRAMES).write()
    early, late = (train_tiny(root, preset="fast").policy for _ in range(2))
    assert stalled[0] > stalled[2] > 0 and stalled[3:] == [0, 0, 0]
    torch.testing.assert_close(early.network.state_dict(), late.network.state_dict(), atol=0, rtol=0)
    assert early.config.usual and early.config.usual == late.config.usual


def test_a_budget_in_minutes_trains_on_what_is_ready_and_resumes_with_an_alarm(
    draft, train_tiny, stalled, monkeypatch, tmp_path
):
    root, update = draft(lengths=LENGTHS, frames=FRAMES).write(), Learner.update
    monkeypatch.setattr("diffusion_policy.training.learner.FEWEST_DECODED_BATCHES", 1)

    def interrupted(self, step, *at):
        if step == 3:
            raise KeyboardInterrupt
        return update(self, step, *at)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "update", interrupted)
        train_tiny(root, preset="fast", minutes=10, out=tmp_path / "run")
    assert stalled[0] > 0 and stalled == stalled[:1] * 3
    assert not diffusion_policy.load(tmp_path / "run").config.usual
    monkeypatch.setattr("diffusion_policy.training.run.Budget.spent", lambda self: 1)
    assert diffusion_policy.train(out=tmp_path / "run", resume=True).policy.config.usual["views"]


def test_a_frozen_camera_costs_its_episode_before_the_first_update(draft, train_tiny, stalled, caplog):
    frames = FRAMES.copy()
    frames[70:102] = frames[70]
    train_tiny(draft(lengths=LENGTHS, frames=frames).write(), preset="fast", steps=1)
    assert stalled == [0] and "is frozen for up to 32 steps in episodes [1]" in caplog.text


def test_a_fault_in_the_background_ends_the_run_and_frees_the_cache(draft, train_tiny, monkeypatch):
    root, decode = draft(lengths=LENGTHS, frames=FRAMES).write(), Video._decode

    def faulty(self, number):
        if number == 100:
            raise DataError("The video is corrupt.")
        return decode(self, number)

    with monkeypatch.context() as patch, pytest.raises(DataError, match="corrupt"):
        patch.setattr(Video, "_decode", faulty)
        train_tiny(root, preset="fast")
    assert train_tiny(root, preset="fast", steps=1).policy.config.usual
