"""What training leaves out: a policy's own steps in corrected episodes, and idle starts and ends."""

import logging

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import UserError
from diffusion_policy.training.optim.distributed import ProcessGroup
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
