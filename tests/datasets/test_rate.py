"""Timestamps overrule a declared rate that the recorder did not keep."""

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.writer import write_episodes

STEPS = np.arange(60)
JITTER_S = np.random.default_rng(0).uniform(0, 0.01, 60)


def recorded(path, clocks, key="timestamp", **attributes):
    moves = np.sin(STEPS[:, None] / 20 + np.arange(len(clocks))[:, None, None] + [0, 1])
    episodes = [{"state": each, "action": each + 0.1, key: clock} for each, clock in zip(moves, clocks, strict=True)]
    write_episodes(path / "demos.zarr", episodes, attributes={"fps": 30} | attributes)
    return path / "demos.zarr"


@pytest.mark.parametrize(
    ("clock", "fps"),
    [
        (STEPS / 15, 15),
        (1.7e9 + STEPS / 15 + JITTER_S, 15),
        (np.round(STEPS * 1000 / 15).astype(int), 15),
        (1_700_000_000 * 10**9 + STEPS * 66_666_667, 15),
        (np.cumsum(np.tile([1, 1, 4], 20)) / 30, 15),  # It keeps up, but stalls on every third step.
        (STEPS / 60, 60),
        (STEPS / 28.5, 30),
        (STEPS / 30 + 5 * (STEPS > 20), 30),  # One pause.
        (STEPS, 30),
        (STEPS // 2 / 15, 30),  # A slower camera's.
        ((1.7e9 + STEPS / 15).astype("f4"), 30),
    ],
)
def test_the_rate_is_the_one_that_the_timestamps_show(tmp_path, clock, fps):
    with open_source(recorded(tmp_path, [clock] * 3), skip_episodes=1) as source:
        assert source.fps == fps
        assert [f"show {fps} Hz, not the 30" in text for text in source.warnings] == [True] * (fps != 30)


def test_a_policy_runs_at_the_demonstrated_speed(tmp_path):
    data = recorded(tmp_path, [STEPS / 15] * 4)
    run = diffusion_policy.train(data=data, steps=1, threads=1, checks=1, out=tmp_path / "run", progress=False)
    assert run.policy.spec.control_hz == 15


def test_timestamps_give_the_rate_where_none_is_declared(tmp_path):
    with open_source(recorded(tmp_path, [STEPS * 100], key="timestamp_ms", fps=None)) as source:
        assert source.fps == 10 and not source.warnings


def test_a_simulator_keeps_its_rate_however_slowly_it_ran(tmp_path):
    with open_source(recorded(tmp_path, [STEPS / 15], env="metaworld/push")) as source:
        assert source.fps == 30 and not source.warnings


@pytest.mark.parametrize(
    ("clocks", "warning"),
    [([STEPS / 30, STEPS / 15, STEPS / 30], "episodes [1] of"), ([STEPS * 3000], "in no usual unit")],
)
def test_odd_episodes_and_unknown_units_are_reported_and_change_nothing(tmp_path, clocks, warning):
    with open_source(recorded(tmp_path, clocks)) as source:
        assert source.fps == 30 and [warning in text for text in source.warnings] == [True]


@pytest.mark.parametrize("key", ["timestamp", "observation.capture_timestamp_s"])
def test_lerobots_timestamps_count_too_and_a_real_clock_overrules_a_computed_one(lerobot_folder, key):
    steps = np.concatenate([np.arange(length, dtype="f4") for length in (13, 17, 6)])
    with open_source(lerobot_folder(extra={"timestamp": steps / 10} | {key: steps / 5})[0]) as source:
        assert source.fps == 5 and key in source.bookkeeping and len(source.read_all("observation.image")) == 36
