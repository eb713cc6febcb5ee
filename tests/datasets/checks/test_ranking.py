import json

import cv2
import numpy as np
import pytest

from diffusion_policy.datasets.checks.ranking import CameraSummary, rank_episodes
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.spec import Feature, Spec

NAMES = ("shoulder.pos", "elbow.pos", "wrist.pos")
SCENE = cv2.resize(np.random.default_rng(0).integers(40, 200, (8, 8, 3), np.uint8), (48, 48))


def reach(random):
    """Three joints follow their targets two steps late, past a still background."""
    along = np.linspace(0, 1, random.integers(70, 90))[:, None]
    action = np.sin(along * [2, 3, 4] + random.normal(0, 0.1, 3)) * random.uniform(0.8, 1.2, 3)
    state = action[np.maximum(np.arange(len(action)) - 2, 0)] + random.normal(0, 0.001, action.shape)
    frames = SCENE[None].repeat(len(action), 0)
    for step, frame in enumerate(frames):
        frame[10:20, step // 3 : step // 3 + 8] = step
    return {"action": action, "state": state, "cam": frames}


def episodes(count=15):
    random = np.random.default_rng(1)
    return [reach(random) for _ in range(count)]


def at(episode, steps):
    return {key: values[steps] for key, values in episode.items()}


def waiting(episode, step, steps=25):
    return at(episode, np.r_[:step, [step] * steps, step : len(episode["action"])])


def twitching(episode):
    episode["action"][30, 1] += 0.5
    return episode


def ranked(data, **options):
    action, state, frames = (np.concatenate([each[key] for each in data]) for key in ("action", "state", "cam"))
    ends, cameras = np.cumsum([len(each["action"]) for each in data]), {"cam": CameraSummary(frames.__getitem__)}
    spec = Spec(observations={"state": Feature("vector", (3,))}, action=Feature("vector", (3,), NAMES))
    spec = fit_profile(spec, {"state": state}, action, episode_spans(ends))
    return rank_episodes(action, {"state": state}, ends, spec, cameras=cameras, **options)


@pytest.mark.parametrize(
    ("spoil", "fault", "words"),
    [
        (lambda each: waiting(each, 0), "idle", "idle for its first 2"),
        (lambda each: waiting(each, 40), "pause", "pauses for 2"),
        (twitching, "jerks", "elbow.pos"),
        (lambda each: at(each, np.s_[3:]) | {"action": each["action"][:-3]}, "lag", "steps sooner"),
        (lambda each: at(each, np.s_[::-1]), "unusual", "unusual"),
        (lambda each: each | {"cam": np.roll(each["cam"], 3, 2)}, "camera", "cam has moved, by 6%"),
        (lambda each: each | {"cam": each["cam"] // 3}, "picture", "other colours or light"),
        (lambda each: at(each, [0] * 50), "idle", "moves in fewer than"),
    ],
)
def test_a_spoiled_episode_ranks_lowest_for_the_right_reason(spoil, fault, words):
    data = episodes()
    data[6] = spoil(data[6])
    worst, *others = ranked(data).episodes
    assert worst.place == 6 and words in worst.faults[fault]
    assert worst.suspect != ("first" in words) and not any(each.suspect for each in others)


def test_units_change_nothing_and_the_usual_lag_is_found():
    data = episodes()
    plain = ranked(data)
    scaled = ranked([each | {"action": 57 * each["action"], "state": 57 * each["state"]} for each in data])
    assert [each.score for each in scaled.episodes] == pytest.approx([each.score for each in plain.episodes], abs=0.05)
    assert plain.lag_steps == pytest.approx(2, abs=0.2)


def test_an_episode_is_judged_within_its_task():
    data = episodes(30)
    data[:5] = [at(each, np.s_[:35]) for each in data[:5]]
    assert {each.place for each in ranked(data).episodes if each.suspect} == set(range(5))
    assert not any(each.suspect for each in ranked(data, tasks=(np.arange(30) < 5).astype(int)).episodes)


def test_inspect_names_joints_warns_of_idling_and_its_flag_works(command, write_demos):
    data = [waiting(each, 0) for each in episodes()]
    data[9] = twitching(data[9])
    path = write_demos(data, names={"action": NAMES})
    said = command("inspect", path, "--skip-episodes", "2").out
    assert "*episode 9 " in said and "    elbow.pos  " in said and "The robot is idle in 2" in said
    assert "--skip-episodes 2,9\n" in said
    summary = json.loads(command("inspect", path, "--skip-episodes", "2,9", "--json").out)
    assert (len(summary["ranking"]), summary["skip_episodes"]) == (13, [])
