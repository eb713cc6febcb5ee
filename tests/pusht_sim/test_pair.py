import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

from pusht_sim import PushTEnv, PushTPairEnv, drawing
from pusht_sim.batch import Batch
from pusht_sim.env import JointPushTEnv


@pytest.mark.filterwarnings("error")
def test_pettingzoos_own_checks():
    parallel_api_test(PushTPairEnv(), num_cycles=400)
    parallel_seed_test(PushTPairEnv, num_cycles=50)


def test_the_second_pusher_takes_two_more_draws_and_changes_nothing_else():
    pair, batch = PushTPairEnv(), Batch(50, pushers=2)
    batch.reset(range(50))
    for seed in range(50):
        random = np.random.RandomState(seed)
        for draw in [(50, 450), (50, 450), (100, 400), (100, 400)]:
            random.randint(*draw)
        random.randn()
        seen, _ = pair.reset(seed=seed)
        assert seen["pusher_0"]["state"] == pytest.approx(PushTEnv(legacy=True).reset(seed=seed)[0])
        assert seen["pusher_0"]["partner_pos"].tolist() == [random.randint(50, 450), random.randint(50, 450)]
        assert seen["pusher_1"]["state"] == pytest.approx(pair.state()[2:])
        assert seen["pusher_1"]["partner_pos"] == pytest.approx(pair.state()[:2])
        assert batch.states([seed])[0] == pytest.approx(pair.state())


@pytest.mark.parametrize("worker", [0, 1])
def test_with_one_pusher_parked_the_other_pushes_as_if_alone(worker):
    start, parked, target = [150.0, 250.0], [480.0, 480.0], [330.0, 262.0]
    order = slice(None, None, 1 - 2 * worker)
    state, action = [*np.ravel([start, parked][order]), 250, 230, 0.3], np.ravel([target, parked][order])
    alone, pair, batch = PushTEnv(), JointPushTEnv(), Batch(1, pushers=2)
    alone.reset(options={"state": start + state[4:]})
    pair.reset(options={"state": state})
    batch.restore([state])
    for _ in range(10):
        expected, found = alone.step(target)[0], pair.step(action)[0]
        batch.step(None, [action])
    assert abs(expected[2] - 250) > 20
    assert found[4:] == pytest.approx(expected[2:]) and batch.states()[0] == pytest.approx(found, abs=0.01)


def test_pushers_pass_through_each_other():
    pair = JointPushTEnv()
    pair.reset(options={"state": [50, 50, 150, 50, 300, 300, 0]})
    steps = [pair.step([150, 50, 50, 50]) for _ in range(15)]
    assert steps[-1][0][:4] == pytest.approx([150, 50, 50, 50], abs=0.1)
    assert not any(step[4]["n_contacts"] for step in steps)


def test_the_simulators_agree_while_both_push():
    """A squeeze can part them, so it is the typical episode that has to agree."""
    count, random = 40, np.random.default_rng(0)
    batch, envs = Batch(count, pushers=2), [JointPushTEnv(legacy=True) for _ in range(count)]
    batch.reset(range(count))
    states = first = np.stack([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    aims = np.tile(first[:, 4:6], 2) + random.normal(0, 30, (count, 4))
    for _ in range(25):
        actions = states[:, :4] + (aims - states[:, :4]).clip(-25, 25)
        states = np.stack([env.step(action)[0] for env, action in zip(envs, actions, strict=True)])
        batch.step(None, actions)
    assert np.median(np.abs(states - first)[:, 4:6].max(1)) > 10
    assert np.median(np.abs(states - batch.states())[:, :6].max(1)) < 0.05


def test_each_pusher_has_its_colour():
    drawing.draw([60, 450, 450, 450, 250, 250, 0], (256, 256, 0), 512)
    picture = drawing.draw([60, 70, 440, 80, 250, 250, 0], (256, 256, 0), 512)
    colours = [tuple(picture[y, x]) for x, y in [(60, 70), (440, 80), (450, 450)]]
    assert colours == [drawing.PUSHER_FILL, drawing.PARTNER_FILL, drawing.BACKGROUND]


def test_success_ends_the_episode_for_both():
    pair = PushTPairEnv()
    pair.reset(options={"state": [30, 30, 60, 30, 256, 256, np.pi / 4]})
    with pytest.raises(ValueError, match="pusher_1 has none"):
        pair.step({"pusher_0": [30, 30]})
    _, rewards, terminated, truncated, _ = pair.step({"pusher_0": [30, 30], "pusher_1": [60, 30]})
    assert [*rewards.values(), *terminated.values(), *truncated.values()] == [1, 1, True, True, False, False]
    assert pair.agents == []
