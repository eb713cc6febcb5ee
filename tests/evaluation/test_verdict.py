"""Policies whose faults are known, because they are written here."""

import json
from pathlib import Path

import numpy as np
import pytest

from diffusion_policy import evaluate_on_data
from diffusion_policy.datasets.identity import episode_hash
from diffusion_policy.evaluation.offline.verdict import curve_finding
from diffusion_policy.evaluation.statistics import paired_ratio
from diffusion_policy.spec import Feature, Spec

COUNT, STEPS, HORIZON, TRAINED = 20, 60, 4, 12
HOME = 10
"""Two entries that start at zero might be the speeds of a base, and would get no role."""
NAMES = ("shoulder", "<b>elbow", "gripper")


def demonstrations():
    """Two joints trail targets that turn at random. The camera `top` shows the episode and the step."""
    random, episodes = np.random.default_rng(0), []
    for number in range(COUNT):
        targets = random.normal(size=(STEPS // 12, 2)).repeat(12, 0).cumsum(0)
        grip = 100.0 * (np.arange(STEPS) > random.integers(10, 50))
        state, frames = np.zeros((STEPS, 2)), np.zeros((STEPS, 8, 8, 3), np.uint8)
        for step in range(1, STEPS):
            state[step] = state[step - 1] + 0.3 * (targets[step - 1] - state[step - 1])
        frames[..., 0], frames[..., 1] = number, np.arange(STEPS)[:, None, None]
        targets, state = targets + HOME, state + HOME
        action = np.column_stack([targets, grip]).astype(np.float32)
        episodes.append({"top": frames, "side": frames // 255, "state": state.astype(np.float32), "action": action})
    return episodes


EPISODES = demonstrations()
ACTIONS = np.stack([each["action"] for each in EPISODES])


class Written:
    def __init__(self, act, trained=TRAINED, horizon=HORIZON):
        camera, action = Feature("image", (8, 8, 3)), Feature("vector", (3,), NAMES)
        observations = {"top": camera, "side": camera, "state": Feature("vector", (2,))}
        self.spec = Spec(observations=observations, action=action, pred_horizon=horizon + 1, action_horizon=horizon)
        self.act = act
        self.about = {"data": {"trained_on": {episode_hash(each): STEPS for each in ACTIONS[:trained]}}}

    def predict(self, history, seed, full=False):
        return self.act(history, seed)[:, : self.spec.action_horizon].astype(np.float32)


def shown(history):
    episode, step = history["top"][:, -1, 0, 0, :2].T.astype(int)
    return episode, ACTIONS[episode[:, None], np.minimum(step[:, None] + np.arange(HORIZON), STEPS - 1)]


def good(history, seed):
    return shown(history)[1] + 0.1


def clumsy(history, seed):
    return shown(history)[1] + [8, 16, 0]


def by_heart(history, seed):
    episode, chunks = shown(history)
    return chunks + np.where(episode < TRAINED, 0.1, 0.6)[:, None, None]


def varied(history, seed):
    """Right, or in half of its draws far off."""
    tosses = np.array([np.random.default_rng(each).integers(2) for each in seed])
    return shown(history)[1] + tosses[:, None, None] * [7, 7, 0]


def blind(history, seed):
    return np.pad(history["state"][:, -1:], [(0, 0), (0, 0), (0, 1)]).repeat(HORIZON, 1)


def copier(history, seed):
    before, now = history["state"][:, :1], history["state"][:, 1:]
    return np.pad(now + (now - before) * (3.33 + np.arange(HORIZON))[:, None], [(0, 0), (0, 0), (0, 1)])


def foreseeing(history, seed):
    """Right, but only with its own motion as well as the camera."""
    return good(history, seed) + 5 * (np.ptp(history["state"], axis=1) == 0).all(1)[:, None, None]


@pytest.fixture(scope="module")
def data(write_demos):
    return write_demos(EPISODES)


@pytest.fixture
def judged(data):
    def judged(act, trained=TRAINED, horizon=HORIZON, **options):
        result = evaluate_on_data(Written(act, trained, horizon), data, progress=False, **{"windows": 96} | options)
        return result, {each.topic: each for each in result.findings}

    return judged


def test_a_good_policy_has_no_problem_and_needs_only_one_camera(judged):
    result, found = judged(good)
    assert result.verdict.startswith("No problem found")
    assert {found[topic].status for topic in ("baseline: joints", "baseline: gripper", "camera: top")} == {"good"}
    assert "gains nothing" in found["camera: side"].text
    assert [(each.episode, each.windows) for each in result.by_episode] == [(n, 12) for n in range(TRAINED, COUNT)]


def test_joints_and_gripper_are_apart_and_a_far_worse_policy_is_warned_of(judged):
    result, found = judged(clumsy)
    assert (result.parts["joints"].error, result.parts["gripper"].error) == pytest.approx((12, 0), abs=1e-4)
    assert found["baseline: joints"].status == found["repeating"].status == "problem"
    assert "worse, most of all in <b>elbow" in found["baseline: joints"].text
    assert found["baseline: gripper"].status == "good" and result.verdict.startswith("2 problems")


def test_a_blind_policy_is_told_so_and_that_repeating_knows_more(judged):
    _, found = judged(blind)
    assert found["camera: top"].status == found["baseline: joints"].status == "problem"
    assert found["copying"].status == "good" and "joints trail their targets" in found["repeating"].text


def test_copying_is_told_from_using_motion_well(judged):
    copying, foresight = judged(copier), judged(foreseeing)
    assert copying[1]["copying"].status == "problem" and "--obs-horizon 1" in copying[1]["copying"].advice
    assert "does more than copy" in foresight[1]["copying"].text
    # The baseline is given the motion only where the policy uses it.
    assert copying[0].parts["joints"].baseline_error < 0.7 * judged(blind)[0].parts["joints"].baseline_error


def test_the_advice_on_more_demonstrations_is_the_same_however_closely_the_policy_fits_its_own(judged):
    early, late = (judged(each)[1]["demonstrations"] for each in (good, by_heart))
    assert early.advice == late.advice and early.text.partition(".")[0] == late.text.partition(".")[0]
    assert "is 1.00 times" in early.text and "is 1.00 times" not in late.text


def test_variety_is_not_called_a_fault_but_losing_to_the_baseline_is_not_passed_either(judged):
    result, found = judged(varied)
    assert "own draws differ" in found["baseline: joints"].text and result.parts["joints"].over_baseline.value > 1
    assert not result.verdict.startswith("No problem")


def test_two_episodes_give_no_interval_but_a_verdict(judged):
    assert judged(good, trained=COUNT - 2)[0].verdict.startswith("No problem found")
    result, found = judged(clumsy, trained=COUNT - 2)
    assert result.parts["joints"].interval is None and not found["evidence"].advice
    assert found["baseline: joints"].status == "problem"


@pytest.mark.parametrize("trained", [0, COUNT])
def test_without_unseen_episodes_nothing_is_vouched_for(judged, trained):
    result, found = judged(good, trained=trained)
    assert "flatter" in found["evidence"].text and "does not show" in result.verdict


@pytest.mark.parametrize(
    ("errors", "words"),
    [
        ([5, 2, 3], "rose during training, from 2 at update 1"),
        ([5, 4, 2], "still falling"),
        ([5, 2, 2], "did not rise"),
        ([5], "only once"),
    ],
)
def test_the_course_of_the_held_out_error(tmp_path, errors, words):
    records = [{"step": 0, "loss": 1}] + [{"step": step, "action_error": each} for step, each in enumerate(errors)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    assert words in curve_finding(tmp_path).text


def test_intervals_cover_the_truth_when_an_episodes_windows_are_alike():
    random, episodes, hits = np.random.default_rng(0), np.arange(6).repeat(40), 0
    for _ in range(400):
        top, bottom = random.gamma(10, size=(2, 6))[:, episodes] * random.gamma(2, size=(2, 240))
        low, high = paired_ratio(2 * top, bottom, episodes).interval
        hits += low < 2 < high
    assert 0.92 < hits / 400 < 0.98


def test_the_files_hold_the_verdict_and_compare_pairs_them(judged, command, tmp_path, blank_plots):
    result, _ = judged(by_heart, out="a")
    judged(good, out="b", trained=TRAINED + 2, horizon=2)
    stored, page = json.loads((tmp_path / "a/eval.json").read_text()), (tmp_path / "a/report.html").read_text()
    assert stored["verdict"] == result.verdict and result.verdict in page and result.findings[0].text in page
    assert "&lt;b&gt;elbow" in page and "<b>elbow" in str(result)
    outcome = json.loads(command("compare", "a", "b", "--json").out)
    assert (outcome["episodes"], outcome["errors"]["joints"]["ratio"]["value"]) == (6, pytest.approx(1 / 6, rel=1e-3))
    said = command("compare", "a", "b").out
    assert "B is nearer" in said and "first 2 steps" in said and "left out: 2" in said
    assert "within noise" in command("compare", "a", "a").out

    old = "format_version action_error repeat_last_action_error shuffled_camera_errors errors_by_dimension"
    old += " repeat_errors_by_dimension held_out windows"
    (tmp_path / "old.json").write_text(json.dumps({key: stored[key] for key in old.split()}))
    assert "A 0.6, B 0.1. B's is 0.17 times A's. That may be noise" in command("compare", "old.json", "b").out
    mixed = command("compare", "a", Path(__file__).parents[1] / "format-1/eval.json")
    assert mixed.status == 2 and "--data" in mixed.err
