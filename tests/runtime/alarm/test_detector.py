"""The alarm, and holding on stale observations, with a filmed arm that has two cameras."""

import cv2
import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import UserError
from diffusion_policy.runtime.alarm.detector import AlarmMonitor, OutOfDistributionDetector
from diffusion_policy.runtime.alarm.freshness import Freshness


def with_two_cameras(episode):
    front = (episode["camera"] * [1.0, 0.8, 0.5]).astype(np.uint8)
    return {"front": front, "side": np.rot90(front, axes=(1, 2)), "q": episode["q"], "action": episode["action"]}


@pytest.fixture(scope="module")
def policy(train_tiny, write_demos, film_arms):
    data = write_demos([with_two_cameras(each) for each in film_arms(1, episodes=12, steps=40)], fps=10)
    unfollowed = {"hand.hands": 0, "hand.whole_size": 8, "hand.landmarks": 0}
    return train_tiny(data, preset="arm", steps=40, batch_size=8, set=unfollowed).policy


@pytest.fixture(scope="module")
def steps(film_arms):
    """The observations of an episode that training has not seen, and that goes on for longer."""
    episode = with_two_cameras(film_arms(1, episodes=1, steps=64, seed=7)[0])
    return [{name: episode[name][step] for name in ("front", "side", "q")} for step in range(64)]


def causes(controller, observations):
    controller.reset(0)
    for observation in observations:
        controller.act(observation)
    return [alarm.cause for alarm in controller.alarms]


MISTAKES = {
    "covered": lambda seen: {"side": np.random.default_rng().integers(20, 24, (96, 96, 3), np.uint8)},
    "swapped": lambda seen: {"front": seen["side"], "side": seen["front"]},
    "colours": lambda seen: {"front": seen["front"][..., ::-1]},
    "moved": lambda seen: {"front": np.roll(seen["front"], 6, 1)},
    "units": lambda seen: {"q": np.degrees(seen["q"])},
    "state": lambda seen: {"q": seen["q"] + [0, 2]},
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named_within_ten_steps_whenever_it_begins(policy, steps, cause, caplog):
    controller = policy.controller(check_observations=False, limits=False)
    for good in (0, 9):
        spoiled = [seen | MISTAKES[cause](seen) for seen in steps[good : good + 10]]
        assert causes(controller, steps[:good] + spoiled)[0] == cause
        assert not controller.holding and str(controller.alarms[0]) in caplog.text


def test_a_robot_that_strays_little_by_little_is_not_said_to_be_in_other_units(policy, steps):
    monitor = AlarmMonitor(OutOfDistributionDetector.of(policy.spec, policy.about))
    for factor in np.geomspace(1, np.degrees(1), 20):
        monitor.look(steps[0] | {"q": factor * steps[0]["q"]}, 0)
    assert [alarm.cause for alarm in monitor.alarms] == ["state"]


def test_two_wrist_cameras_that_look_alike_get_the_right_cause_or_none(train_tiny, write_demos):
    generator = np.random.default_rng(0)
    table = cv2.resize(generator.uniform(40, 220, (12, 12, 3)), (96, 96), interpolation=cv2.INTER_CUBIC) * [1, 0.9, 0.8]

    def episode():
        hands = 32 + 28 * np.sin(np.arange(31)[:, None] / 9 + generator.uniform(0, 7, 4))
        crops = [[table[y : y + 32, x : x + 32] for x, y in hands[:-1, own].astype(int)] for own in ([0, 1], [2, 3])]
        left, right = (np.array(crops) + generator.normal(0, 2, (2, 30, 32, 32, 3))).clip(0, 255).astype(np.uint8)
        left[:, 26:, 8:24], right[:, 26:, 10:26] = 20, 20  # Each sees its own fingers.
        return {"left": left, "right": right, "q": hands[:-1].astype("f4"), "action": hands[1:].astype("f4")}

    policy = train_tiny(write_demos([episode() for _ in range(20)]), preset="fast", steps=1).policy
    detector, seen = OutOfDistributionDetector.of(policy.spec, policy.about), episode()
    for change, right in [(lambda frame: frame[..., ::-1], "colours"), (lambda frame: frame[::-1, ::-1], "scene")]:
        named = [
            cause
            for step in range(30)
            for cameras in (["left"], ["left", "right"])
            for cause, _ in detector.findings(
                {name: (change if name in cameras else np.asarray)(values[step]) for name, values in seen.items()}
            )
        ]
        assert set(named) <= {right, "scene"} and named.count(right) > 45


def test_an_ordinary_episode_in_other_light_raises_none_until_it_is_overdue(policy, steps):
    dim = [seen | {"front": (0.7 * seen["front"]).astype(np.uint8)} for seen in steps]
    assert causes(policy.controller(), dim[:40]) == []
    assert causes(policy.controller(), dim) == ["overdue"]


@pytest.mark.parametrize(("name", "count"), [("g1_head", 3), ("g1_head", 10), ("cr5_wrist", 10)])
def test_a_real_robots_later_sessions_seldom_raise_it_and_are_never_held(train_tiny, test_data, name, count):
    path = test_data / f"samples/lerobot_v21_{name}"
    policy = train_tiny(path, preset="state", steps=1, episodes=range(count)).policy
    with diffusion_policy.open_data(path, skip_episodes=range(count)) as source:
        states, actions = (
            np.split(source.read_all(key), source.episode_ends[:-1]) for key in ("observation.state", "action")
        )
    detector, rung = OutOfDistributionDetector.of(policy.spec, policy.about), []
    for own_states, own_actions in zip(states, actions, strict=True):
        steps, monitor = [{"observation.state": state} for state in own_states], AlarmMonitor(detector)
        rung.append(any(monitor.look(steps[step], step) for step in range(0, len(steps), 8)))
        assert not any(map(Freshness(policy.spec, detector.statistics).fault, steps[1:], own_actions))
    assert np.mean(rung) <= 0.1


def test_two_demonstrations_that_happen_to_be_alike_do_not_make_a_third_unusual(train_tiny, write_demos, film_arms):
    first, *others = map(with_two_cameras, film_arms(1, episodes=11, steps=40))
    again = first | {"q": first["q"] + np.float32(0.001)}
    policy = train_tiny(write_demos([first, again], fps=10), preset="fast", steps=1).policy
    detector = OutOfDistributionDetector.of(policy.spec, policy.about)
    seen = [{name: each[name][step] for name in ("front", "side", "q")} for each in others for step in range(0, 40, 8)]
    assert not any(map(detector.findings, seen))
    for cause in ("covered", "colours", "units"):
        assert cause in dict(detector.findings(seen[3] | MISTAKES[cause](seen[3])))


def test_plans_that_keep_changing_raise_it(policy, steps):
    class Wavering(diffusion_policy.Policy):
        spec, about, swing = policy.spec, policy.about, 1

        def predict(self, *arguments, **options):
            self.swing *= -1
            return policy.predict(*arguments, **options) + self.swing

    controller = Wavering().controller()
    assert causes(controller, steps[:12]) == ["plans"] and "unsure" in str(controller.alarms[0])


@pytest.mark.parametrize("preset", ["arm", "state"])
def test_a_joint_that_only_trembled_does_not_upset_the_plans_from_elsewhere(train_tiny, test_data, preset):
    path = test_data / "samples/lerobot_v21_cr5_wrist"  # Its last joint is first turned during the fifth episode.
    run = train_tiny(path, preset=preset, steps=20, episodes=range(3), observe=["observation.state"])
    with diffusion_policy.open_data(path) as source:
        state = source.read("observation.state", 40, 42)
    histories = {
        "observation.state": state + 0.5 * np.eye(6, dtype=np.float32)[[5, 5, 0], None] * [[[0]], [[1]], [[1]]]
    }
    for policy in (run.policy, diffusion_policy.load(run.out)):
        recorded, parked_elsewhere, really_moved = policy.condition(histories)
        assert np.abs(parked_elsewhere - recorded).max() < np.abs(really_moved - recorded).max()


def test_it_changes_no_action_unless_asked(policy, steps):
    spoiled = [seen | MISTAKES["colours"](seen) for seen in steps[:10]]
    watched, unwatched = policy.controller(0), policy.controller(0, on_alarm=None)
    np.testing.assert_array_equal([*map(watched.act, spoiled)], [*map(unwatched.act, spoiled)])
    holding = policy.controller(on_alarm="hold")
    holding.reset(last_action=[-0.5, 1.0])
    assert [holding.act(seen).tolist() for seen in spoiled + steps] == [[-0.5, 1.0]] * 74
    with pytest.raises(UserError, match="BGR"):
        policy.controller(on_alarm="raise").act(spoiled[0])
    with pytest.raises(UserError, match="no alarm"):
        diffusion_policy.load("pusht-state").controller(on_alarm="hold")


def test_it_works_from_a_checkpoint_through_onnx_and_the_server(policy, steps, tmp_path):
    pytest.importorskip("onnxruntime")
    from websockets.sync.client import connect

    from diffusion_policy.runtime import wire

    diffusion_policy.export(policy.folder, tmp_path / "onnx", sampling_steps=1)
    spoiled = steps[0] | MISTAKES["swapped"](steps[0])
    with diffusion_policy.PolicyServer(tmp_path / "onnx", port=0) as server:
        with diffusion_policy.load(server.url) as remote:
            assert causes(remote.controller(), [spoiled]) == ["swapped"] * 2
        with connect(server.url, proxy=None) as client:
            client.recv()
            for observation, expected in [(steps[0], ""), (spoiled, "swapped")]:
                client.send(wire.pack(observation))
                alarm = wire.unpack(client.recv()).get("alarm", "")
                assert expected in alarm and bool(alarm) == bool(expected)


def test_the_robot_holds_while_a_camera_is_frozen_and_then_starts_afresh(policy, steps, caplog):
    controller, held, actions = policy.controller(0), [], []
    for step, seen in enumerate(steps[:30]):
        actions.append(controller.act(seen | ({"side": steps[5]["side"]} if 5 < step < 20 else {})))
        held.append(controller.holding)
    assert np.flatnonzero(held).tolist() == list(range(9, 20))
    assert np.ptp(actions[8:20], axis=0).max() == 0 and caplog.text.count("'side' is frozen") == 1


def test_a_picture_that_was_still_in_the_demonstrations_is_not_frozen(train_tiny, write_demos, film_arms, steps):
    episodes = [with_two_cameras(each) for each in film_arms(1, episodes=2, steps=20)]
    data = write_demos([each | {"side": each["side"][-1:].repeat(20, 0)} for each in episodes])
    policy = train_tiny(data, preset="arm", set={"hand.hands": 0, "hand.whole_size": 8}).policy
    for still, holds in [("side", False), ("front", True)]:
        controller = policy.controller()
        causes(controller, [seen | {still: steps[0][still]} for seen in steps[:12]])
        assert controller.holding == holds


def test_a_slow_camera_and_a_robot_at_rest_are_no_fault(policy, steps):
    controller, noise = policy.controller(0), np.random.default_rng(0).normal(0, 1e-3, (40, 2))
    for step, seen in enumerate(steps[:20]):
        controller.act(seen | {"side": steps[step // 3 * 3]["side"]})
        assert not controller.holding
    controller.reset()
    for tremor in noise:
        controller.act(steps[0] | {"q": steps[0]["q"] + tremor})
        assert not controller.holding


def test_it_holds_while_observations_are_old_or_have_stopped():
    class Mover(diffusion_policy.Policy):
        feature = diffusion_policy.Feature("vector", (1,), low=(-1,), high=(1,), roles=("velocity",))
        spec = diffusion_policy.Spec(observations={"x": feature}, action=feature)

        def predict(self, history, seed=None):
            return np.full((1, 8, 1), 0.5)

    controller = Mover().controller()
    assert [controller.act({"x": [x]}, age_s=age).item() for x, age in [(0, 0), (0.1, 0.6), (0.2, 0.1)]] == [
        0.5,
        0,
        0.5,
    ]
    assert [controller.act({"x": [0.3]}).item() for _ in range(40)] == [0.5] * 24 + [0] * 16
    assert controller.act({"x": [0.31]}).item() == 0.5
