import json
import os
from pathlib import Path

import numpy as np
import pytest

from diffusion_policy.errors import CheckpointError, OutputError
from diffusion_policy.replay import ProportionalBuffer, RankBuffer, UniformBuffer

KINDS = [UniformBuffer, ProportionalBuffer, RankBuffer]


def filled(kind, count=7):
    """The files in format-1 were saved from this. They stay as they are when the format moves on."""
    buffer, numbers = kind(5, seed=0), np.arange(count)
    buffer.add({"id": numbers, "next/obs": np.ones((count, 2), np.float32), "done": numbers % 2 == 0}, numbers % 3)
    return buffer


def assert_same_future(one, other):
    for buffer in (one, other):
        buffer.add({"id": [99], "next/obs": np.ones((1, 2), np.float32), "done": [True]})
    for _ in range(3):
        sample = one.sample(4, 0.5)
        np.testing.assert_equal(tuple(other.sample(4, 0.5)), tuple(sample))
        for buffer in (one, other):
            buffer.update(sample.ids, sample.weights)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 3, 5, 7])
def test_a_loaded_buffer_goes_on_as_the_saved_one_does(kind, count, tmp_path):
    buffer, loaded = filled(kind, count), filled(kind, 12)
    if count:
        buffer.update(buffer.sample(2).ids, [9, 0.1])
    buffer.save(str(tmp_path / "buffer"))
    loaded.load(tmp_path / "buffer")
    assert len(loaded) == len(buffer)
    assert_same_future(buffer, loaded)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_is_a_snapshot(kind):
    buffer = filled(kind)
    state = buffer.state()
    assert_same_future(buffer, filled(kind))
    buffer.restore(state)
    assert_same_future(buffer, filled(kind))
    np.testing.assert_equal(state, filled(kind).state())


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_still_loads(kind):
    buffer = kind(5)
    buffer.load(Path(__file__).parent / "format-1" / f"{kind.__name__}.npz")
    sample, expected = buffer.sample(20), filled(kind).sample(20)
    np.testing.assert_equal((sample.items, sample.ids), (expected.items, expected.ids))
    np.testing.assert_allclose(sample.weights, expected.weights, rtol=1e-6)


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    path, buffer = tmp_path / "buffer.npz", filled(ProportionalBuffer)
    buffer.save(path)
    content, state = path.read_bytes(), buffer.state()
    for index in range(0, len(content), 3):
        for broken in (content[:index], content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :]):
            path.write_bytes(broken)
            try:
                buffer.load(path)
            except CheckpointError as error:
                assert "buffer.npz is damaged" in str(error)
            assert all(np.array_equal(array, state[name]) for name, array in buffer.state().items())


def test_other_files_are_refused(tmp_path):
    path, state = tmp_path / "buffer.npz", filled(RankBuffer).state()
    with pytest.raises(CheckpointError, match="no file"):
        RankBuffer(5).load(path)
    newer = np.frombuffer(json.dumps({"format_version": 2}).encode(), np.uint8)
    for arrays, words in [
        ({"weights": np.zeros(3)}, "not a replay buffer"),
        (state | {"items/0": np.array([None] * 5)}, "damaged"),  # Reading it would take a pickle.
        (state | {"items/0": np.zeros(4)}, "damaged"),
        (state | {"priorities": np.full(5, np.nan)}, "damaged"),
        (state | {"header": newer}, "Upgrade"),
        (filled(UniformBuffer).state(), "as the saved one was made"),
        (RankBuffer(6).state(), "as the saved one was made"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(CheckpointError, match=words):
            RankBuffer(5).load(path)


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch, files_in):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    filled(UniformBuffer, 3).save(tmp_path / "buffer.npz")
    before = files_in(tmp_path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OutputError, match="No space"):
        filled(UniformBuffer).save(tmp_path / "buffer.npz")
    assert files_in(tmp_path) == before
