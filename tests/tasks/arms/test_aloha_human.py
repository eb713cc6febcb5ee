"""Replaying the human ALOHA demonstrations in the simulator."""

import numpy as np
import pytest

from diffusion_policy import open_data
from diffusion_policy.errors import DataError
from diffusion_policy.tasks.aloha.task import START_SEEDS
from diffusion_policy.tasks.arms.demonstrations import STATES, record_episode
from diffusion_policy.tasks.catalogue import make_task
from diffusion_policy.tasks.simulator import SceneLayout


@pytest.mark.parametrize(("task", "episode"), [("transfer-cube", 2), ("insertion", 2)])
def test_a_recording_succeeds_from_its_own_start_and_not_from_another(test_data, task, episode):
    pytest.importorskip("gym_aloha")
    with open_data(test_data / f"aloha_sim_{task.replace('-', '_')}_human", episodes=[episode]) as source:
        actions, joints = source.read_all("action"), source.read_all("observation.state")
    world = make_task(f"aloha-human/{task}", {}).world()

    def play(seed):
        world.reset(seed)
        return zip(*((world.vectors()["joints"], world.step(action)[1]) for action in actions), strict=True)

    states, successes = play(START_SEEDS[episode])
    assert any(successes) and np.median(np.abs(np.stack(states) - joints)) < 1e-3
    assert not any(list(play(episode))[1])


def test_the_recorded_states_give_a_teacher_the_points_that_the_simulator_had():
    pytest.importorskip("gym_aloha")
    world = make_task("aloha-human/insertion", {}).world()
    layout = SceneLayout.of(world.model)
    world.reset(3)
    actions, live = np.tile(world.vectors()["joints"] + 0.2, (10, 1)), []
    for action in actions:
        live.append(layout.read(world.data))
        world.step(action)
    world.reset(3)
    states = record_episode(world, actions, [STATES])[STATES]
    assert np.ptp(live, axis=0).max() > 0.02
    np.testing.assert_allclose(layout.of_states(world.model, states), live, atol=1e-5)


def test_other_data_is_not_played_again(write_demos):
    data = write_demos([{"joints": np.zeros((400, 14), np.float32), "action": np.zeros((400, 14), np.float32)}])
    with pytest.raises(DataError, match="leave out replayed:"):
        open_data(f"replayed:{data}")
