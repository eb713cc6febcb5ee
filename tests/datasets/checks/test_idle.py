import numpy as np
import pytest

from diffusion_policy.datasets.checks.idle import active_rows, idle_rows
from diffusion_policy.spec import Feature

STEPS, START, STOP = 120, 25, 95
ENDS = STEPS * np.arange(1, 7)


def speeds():
    """(episodes, steps, 3): zero before START and from STOP on."""
    generator, moving = np.random.default_rng(0), np.zeros((len(ENDS), STEPS, 3))
    phases = np.linspace(0, 4, STOP - START)[:, None] + generator.uniform(0, 6, (len(ENDS), 1, 3))
    moving[:, START:STOP] = np.sin(phases + np.array([0, 1, 2]) * np.linspace(0, 2, STOP - START)[:, None]) + 0.3
    return moving


def found(actions, state, roles=None):
    actions = actions.reshape(ENDS[-1], -1)
    vectors = {} if state is None else {"state": state.reshape(ENDS[-1], -1)}
    feature = Feature("vector", actions.shape[1:], roles=roles)
    return active_rows(actions, vectors, ENDS, feature) - (ENDS - STEPS)[:, None]


@pytest.mark.parametrize("units", [(1, 1, 1), (1000, 57, 0.001)])
@pytest.mark.parametrize("role", ["position", "velocity"])
@pytest.mark.parametrize("known", [True, False])
def test_idle_starts_and_ends_are_found_through_noise_in_any_units(units, role, known):
    noise = np.random.default_rng(1).normal(size=(2, len(ENDS), STEPS, 3))
    places = 50 + speeds().cumsum(1)
    actions = places + 0.1 * noise[0] if role == "position" else speeds() + 0.01 * noise[0]
    spans = found(actions * units, (places + 0.1 * noise[1]) * units, (role,) * 3 if known else None)
    assert np.abs(spans - [START, STOP]).max() <= 5


@pytest.mark.parametrize("roles", [("velocity",) * 3, (None,) * 3])
def test_a_steady_push_is_not_idle_even_against_a_wall(roles):
    pushing = speeds()
    pushing[:, STOP:, 0] = 0.2
    for state in (speeds().cumsum(1), None):
        assert (found(pushing, state, roles)[:, 1] == STEPS).all()


def test_a_closing_gripper_is_not_idle():
    places, grip = speeds().cumsum(1), np.zeros((len(ENDS), STEPS, 1))
    grip[:, 100:] = 1
    width = 0.04 * (1 - np.clip((np.arange(STEPS) - 100) / 12, 0, 1))[:, None] + 0 * grip
    actions, roles = np.concatenate([places, grip], 2), ("position",) * 3 + ("gripper",)
    assert (found(actions, np.concatenate([places, width], 2), roles)[:, 1] >= 107).all()
    assert (found(actions, places, roles)[:, 1] >= 104).all()


def test_an_episode_in_which_nothing_happens_is_empty_and_a_pause_is_kept():
    moving = speeds()
    moving[2], moving[3, 50:70] = 0, 0
    spans = found(moving, moving.cumsum(1))
    assert spans[2].tolist() == [0, 0]
    assert spans[3].tolist() == [START, STOP]
    idle = idle_rows(moving.reshape(-1, 3), {"state": moving.cumsum(1).reshape(-1, 3)}, ENDS)
    assert idle.reshape(-1, STEPS)[3, 50:70].all()


def test_random_actions_are_not_mistaken_for_noise():
    actions, state = np.random.default_rng(0).uniform(size=(2, len(ENDS), STEPS, 3))
    assert (found(actions, state, ("position",) * 3) == [0, STEPS]).all()


def test_rough_motion_is_not_mistaken_for_noise():
    walk = np.sin(np.random.default_rng(0).normal(0, 0.2, (ENDS[-1] + 1, 3)).cumsum(0))
    assert idle_rows(walk[1:], {"state": walk[:-1]}, ENDS).mean() < 0.02


def test_episodes_too_short_to_judge_are_kept():
    assert active_rows(np.zeros((3, 2)), {}, np.array([1, 3])).tolist() == [[0, 1], [1, 3]]
