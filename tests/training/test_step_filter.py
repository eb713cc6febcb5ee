"""What training leaves out: a policy's own steps, episodes with a dead camera, and idling that is no wait."""

import logging

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import UserError
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.setup import prepare


def episode(seed, idle=0):
    path = np.random.default_rng(seed).uniform(0.5, 1, (41, 2)).cumsum(0).astype("f4")
    path = np.pad(path, [(idle, idle), (0, 0)], "edge")
    return {"q": path[:-1], "action": path[1:]}


def rows(*data, **changes):
    given = {"data": list(map(str, data)), "obs_horizon": 1, "pred_horizon": 4, "action_horizon": 2, **changes}
    data = prepare(given, ProcessGroup.join("cpu"))[0].data
    return set(data.training.flatten().tolist()), set(data.held_out.flatten().tolist())


@pytest.mark.parametrize("demonstrations", [0, 3, 12])
def test_only_the_corrections_are_learnt_and_they_are_never_held_out(write_demos, demonstrations):
    marks = np.isin(np.arange(40), [*range(10, 20), *range(30, 40)])
    corrected = write_demos([episode(100 + n) | {"intervention": marks} for n in range(20)])
    plain = [write_demos([episode(n) for n in range(demonstrations)])] if demonstrations else []
    training, held_out = rows(corrected, *plain, holdout=0.5)
    assert {row for row in training if row < 800} == set(np.flatnonzero(np.tile(marks, 20)))
    assert all(row >= 800 for row in held_out) and bool(held_out) == bool(demonstrations)


def test_an_episode_without_an_intervention_is_a_demonstration(write_demos):
    episodes = [episode(n) | {"intervention": np.arange(40) >= (30, 40)[n]} for n in range(2)]
    assert rows(write_demos(episodes), holdout=0)[0] == set(range(30, 80))
    with pytest.raises(UserError, match="one flag a step"):
        rows(write_demos([episode(0) | {"intervention": np.ones((40, 2), bool)}]))


def test_slices_of_a_run_in_which_nobody_took_over_are_the_policys_own(write_demos, caplog):
    path = np.random.default_rng(0).normal(size=(161, 2)).cumsum(0).cumsum(0).astype("f4")
    run = {"q": path[:-1], "action": path[1:], "intervention": np.isin(np.arange(160), range(90, 110))}
    slices = [{key: values[start : start + 40] for key, values in run.items()} for start in range(0, 160, 40)]
    demonstrations = [episode(n) | {"intervention": np.zeros(40, bool)} for n in range(2)]
    assert rows(write_demos(slices + demonstrations), holdout=0, trim_idle=False)[0] == {
        *range(90, 110),
        *range(160, 240),
    }
    assert "Leaving out episodes 0-1,3: a policy played them" in caplog.text


def test_a_lerobot_dataset_with_the_column_holds_no_demonstration(write_demos):
    def as_converted(number, taken_over_from):
        counts = {"episode_index": np.full(40, number), "index": 40 * number + np.arange(40)}
        return episode(number) | counts | {"intervention": np.arange(40) >= taken_over_from}

    corrections, uncorrected = (
        write_demos([as_converted(0, 40), as_converted(1, 30)]),
        write_demos([as_converted(0, 40)]),
    )
    assert rows(corrections, write_demos([episode(2)]), holdout=0)[0] == set(range(70, 120))
    with pytest.raises(UserError, match="nobody takes over"):
        rows(uncorrected)


def filmed(seed, camera=lambda frames: frames):
    """The picture of a textured room slides as the robot moves."""
    steps, generator = episode(seed), np.random.default_rng(seed)
    room = np.kron(np.random.default_rng(0).integers(40, 220, (8, 8, 3)), np.ones((4, 4, 1)))
    frames = np.stack([np.roll(room, round(x / 4), 1) for x in steps["q"][:, 0]]) + generator.normal(
        0, 2, (40, 32, 32, 3)
    )
    return steps | {"wrist": camera(frames).clip(0, 255).astype(np.uint8)}


DEATHS = {
    "black": lambda frames: 0 * frames,
    "covered": lambda frames: np.random.default_rng(0).normal(30, 3, frames.shape),
    "black halfway": lambda frames: frames * (np.arange(40) < 20)[:, None, None, None],
    "frozen": lambda frames: frames[:1].repeat(40, 0),
}


@pytest.mark.parametrize("death", DEATHS)
def test_an_episode_with_a_dead_camera_is_left_out_and_does_not_blind_the_alarm(write_demos, train_tiny, death, caplog):
    episodes = [filmed(n, DEATHS[death]) if n == 3 else filmed(n) for n in range(12)]
    data = write_demos(episodes)
    caplog.set_level(logging.INFO, "diffusion_policy")
    assert set.union(*rows(data)) == set(range(480)) - set(range(120, 160))
    assert "Leaving out episodes 3, in which 'wrist' is blank or frozen" in caplog.text
    controller = train_tiny(data, set={"objects.count": 0}).policy.controller()
    controller.act({"q": episodes[0]["q"][0], "wrist": np.zeros((32, 32, 3), np.uint8)})
    assert [alarm.cause for alarm in controller.alarms] == ["covered"]


def test_so_is_one_whose_depth_is_empty_for_long(write_demos):
    depth = np.random.default_rng(0).uniform(1, 2, (4, 40, 16, 16)).astype("f4")
    depth[1, 25:] = 0
    kept = rows(write_demos([episode(n) | {"depth": depth[n]} for n in range(4)]), holdout=0)[0]
    assert kept == set(range(160)) - set(range(40, 80))


def waiting(seed, signal, reaction=0):
    """The robot stands for 30 to 50 steps, and sets off `reaction` steps after the signal. Its sensors have noise."""
    generator = np.random.default_rng(seed)
    wait = generator.integers(30, 50)
    travelled = np.clip((np.arange(141) - wait - reaction) / 100, 0, None)
    path = generator.normal(0, 0.02, 2) + travelled[:, None] * [0.5, -0.3] + generator.normal(0, 2e-4, (141, 2))
    since = np.arange(140) - wait
    frames = generator.normal(60, 2, (140, 48, 48, 3))
    for frame, x in zip(frames, path[:, 0], strict=False):
        frame[20:28, 5 + round(50 * x) : 13 + round(50 * x)] += 150
    lamp = np.zeros((48, 48, 1))
    lamp[3:5, 40:42] = 150
    lit = (since >= 0)[:, None, None, None] * lamp
    cloud = generator.uniform(0, 1, (1, 256, 3)) + generator.normal(0, 1e-3, (140, 256, 3))
    cloud[:, :24] = np.where(since[:, None, None] >= 0, 0.1, 0.9) + cloud[:, :24] / 20
    observed = {
        "none": {"camera": frames.astype(np.uint8), "speed": np.diff(travelled, prepend=0)[:-1, None].astype("f4")},
        "flag": {"door": (since >= 0)[:, None].astype("f4")},
        "pulse": {"bell": np.isin(since, [-3, -2])[:, None].astype("f4")},
        "sliding door": {"door": np.clip(1 + since / 15, 0, 1)[:, None].astype("f4")},
        "lamp": {"camera": (frames + lit).astype(np.uint8)},
        "depth": {"depth": (800 + frames - lit)[..., 0].astype(np.uint16)},
        "cloud": {"cloud": cloud.astype("f4")},
    }[signal]
    return {"q": path[:-1].astype("f4"), "action": path[1:].astype("f4"), **observed}


@pytest.mark.parametrize("signal", ["flag", "pulse", "sliding door", "lamp", "depth", "cloud", "none"])
def test_a_wait_that_something_observed_ends_is_kept(write_demos, signal):
    kept = rows(write_demos([waiting(n, signal) for n in range(4)]), holdout=0)[0]
    early = {row for row in range(4 * 140) if row % 140 < 25}
    assert kept & early == (set() if signal == "none" else early)


def test_idling_long_after_the_signal_is_still_trimmed(write_demos):
    kept = rows(write_demos([waiting(n, "lamp", reaction=45) for n in range(4)]), holdout=0)[0]
    steps = np.bincount([row % 140 for row in kept])
    assert (steps[:30] == 4).all() and not steps[58:70].any()


def test_idle_starts_and_ends_are_trimmed_and_that_is_said(write_demos, caplog):
    data = write_demos([episode(n, idle=30) for n in range(4)])
    with caplog.at_level(logging.INFO, "diffusion_policy"):
        steps = {row % 100 for row in rows(data, holdout=0)[0]}
    assert set(range(30, 72)) <= steps <= set(range(28, 77)) and "idle steps" in caplog.text
    assert len(rows(data, holdout=0, trim_idle=False)[0]) == 400


def test_the_script_takes_over_from_a_bad_policy_and_finishes(two_demonstrations, train_tiny, command, monkeypatch):
    pytest.importorskip("metaworld")
    from diffusion_policy.tasks.metaworld.world import MetaWorld

    two_demonstrations("metaworld/reach", monkeypatch).close()
    run = train_tiny("metaworld/reach", preset="arm", encoder="none")
    assert command("record", "--policy", run.out, "--take-over", "--episodes", 1, "--out", "fixed.zarr").status == 0
    with diffusion_policy.open_data("fixed.zarr") as source:
        marks, actions = source.read_all("intervention")[:, 0], source.read_all("action")
        assert source.attributes["source"] == "policy rollouts, corrected by a script"
    assert marks.tolist() == sorted(marks) and not marks[0] and marks[-1]
    world = MetaWorld("reach")
    world.reset(1000)
    assert any(world.step(action)[1] for action in actions)
    assert train_tiny(["metaworld/reach", "fixed.zarr"], preset="arm").policy.config.environment.id == "metaworld/reach"
