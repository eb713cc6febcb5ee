"""An arm reaches for a block. Policies that are written here see it in full, in part, or not at all."""

from dataclasses import replace

import numpy as np
import pytest

from diffusion_policy import evaluate_on_data
from diffusion_policy.datasets.identity import episode_hash, episode_spans
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.spec import Feature, Spec

SIDE, STEPS, HORIZON, RATE = 48, 60, 6, 0.1
HOME, MIDDLE, BIN = np.array([6.0, 6.0]), np.array([32.0, 32.0]), np.array([40.0, 6.0])
PIXELS = np.stack(np.meshgrid(np.arange(SIDE), np.arange(SIDE)), -1)


def blob(places):
    return 255 * np.exp(-np.square(PIXELS - places[..., None, None, :]).sum(-1) / 18)


def demonstrations(count, spread=10.0, tremor=0.0, late=0, spacing=0, reach=40):
    """The hand closes in on the block by a fraction of the way in each step, and then on a bin."""
    random, episodes = np.random.default_rng(0), []
    for number in range(count):
        block, hands, targets = MIDDLE + random.uniform(-spread, spread, 2), [HOME], []
        block += spacing * (np.array(divmod(number, 4)) - [1, 1.5])
        wander = tremor * random.normal(size=(STEPS // 6, 2)).repeat(6, 0)
        for step in range(STEPS):
            way = (block if step < reach else BIN) - hands[-1]
            targets.append(hands[-1] + RATE * way + wander[step] * np.linalg.norm(way) / 40)
            hands.append(targets[-1])
        hand, frames = np.array(hands[:-1], np.float32), np.zeros((STEPS, SIDE, SIDE, 3), np.uint8)
        frames[..., 0], frames[..., 1] = blob(block), blob(hand[(np.arange(STEPS) - late).clip(0)])
        state = np.hstack([hand, np.broadcast_to(block, hand.shape)], dtype=np.float32)
        episodes.append({"top": frames, "hand": hand, "state": state, "action": np.array(targets, np.float32)})
    return episodes


class Reaching:
    """It heads for a point that lies the fraction `sight` of the way from the middle to the block."""

    def __init__(self, episodes, sight, vector):
        self.sight, self.vector, steps = sight, vector, len(episodes[0]["action"])
        observations = {vector: Feature("vector", episodes[0][vector].shape[1:])}
        observations |= {"top": Feature("image", (SIDE, SIDE, 3))} if vector == "hand" else {}
        spec = Spec(observations=observations, action=Feature("vector", (2,)))
        states, actions = (np.concatenate([each[key] for each in episodes]) for key in (vector, "action"))
        spec = fit_profile(spec, {vector: states}, actions, episode_spans(steps * np.arange(1, len(episodes) + 1)))
        self.spec = replace(spec, obs_horizon=1, pred_horizon=HORIZON, action_horizon=HORIZON)
        self.about = {"data": {"trained_on": {episode_hash(each["action"]): steps for each in episodes[2:]}}}

    def predict(self, history, seed, full=False):
        hand, block = np.split(history[self.vector][:, -1], [2], axis=1)
        if "top" in history:
            red = history["top"][:, -1, ..., :1].astype(float)
            block = (red * PIXELS).sum((1, 2)) / red.sum((1, 2))
        way = MIDDLE + self.sight * (block - MIDDLE) - hand
        return hand[:, None] + way[:, None] * (1 - (1 - RATE) ** np.arange(1, HORIZON + 1))[:, None]


@pytest.fixture
def judged(write_demos):
    def judged(episodes, sight=1.0, vector="hand"):
        result = evaluate_on_data(Reaching(episodes, sight, vector), write_demos(episodes), windows=16, progress=False)
        return result, {each.topic: each for each in result.findings}

    return judged


@pytest.mark.parametrize(
    ("sight", "vector", "status"),
    [
        (1, "hand", "good"),
        (0.65, "hand", "unsure"),
        (0.4, "hand", "problem"),
        (0, "state", "problem"),
        (1, "state", "good"),
    ],
)
def test_the_reaction_is_the_fraction_of_the_blocks_offset_that_the_policy_sees(judged, sight, vector, status):
    result, found = judged(demonstrations(10), sight, vector)
    # Scenes are swapped after one step, when the demonstrator has less of the way left than the policy has.
    assert result.reaction == pytest.approx(sight / (1 - RATE), abs=0.02) and found["objects"].status == status
    assert "2 unseen episodes" in found["objects"].text and "delay: top" not in found


def test_a_block_that_is_left_early_is_found_by_where_the_hand_first_slows_down(judged):
    episodes = demonstrations(10, reach=20)  # From then on all paths meet, at the bin.
    waiting = [{key: np.concatenate([each[key], each[key][-1:].repeat(90, 0)]) for key in each} for each in episodes]
    for each in waiting:
        each["hand"][STEPS:, 1] = each["action"][STEPS:, 1] = np.linspace(BIN[1], 40, 90)
    assert judged(waiting, sight=0)[1]["objects"].status == "problem"


def test_a_demonstrators_tremor_is_not_held_against_the_policy(judged):
    assert judged(demonstrations(14, tremor=0.6))[1]["objects"].status == "good"


def test_a_block_that_never_moves_is_no_fault_of_the_policy(judged):
    result, found = judged(demonstrations(10, spread=0, tremor=0.6))
    assert result.reaction is None and "cannot tell" in found["objects"].text


def test_late_frames_are_found_with_their_delay(judged):
    found = judged(demonstrations(5, late=9))[1]["delay: top"]
    assert found.status == "problem" and "about 9 steps" in found.text


@pytest.mark.parametrize(
    ("count", "spacing", "words"), [(12, 20, "should help"), (12, 3, "close"), (6, 3, "should help")]
)
def test_more_demonstrations_are_advised_while_they_are_few_or_leave_gaps(judged, count, spacing, words):
    found = judged(demonstrations(count, spread=0, spacing=spacing), vector="state")[1]["demonstrations"]
    assert words in found.text and f"of {count - 2} that it learned from" in found.text
