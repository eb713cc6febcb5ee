"""From the demonstrations to the robot or the report, with no option given."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import diffusion_policy
from diffusion_policy import Feature, Policy, Spec, UserError
from diffusion_policy.evaluation.result import read_result
from diffusion_policy.models.config import Choosing
from diffusion_policy.tasks.keys import match_keys

V1 = Path(__file__).parent / "fixtures/v1"
unpack = runpy.run_path(str(V1 / "unpack.py"))["unpack"]
pytestmark = pytest.mark.usefixtures("blank_plots")


class Slider(gymnasium.Env):
    """Pays its action, whatever its box says, and knows nothing of success."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), False, False, {}


gymnasium.register("Slider-v0", Slider, max_episode_steps=10)


@pytest.fixture(scope="module")
def slider_run(train_tiny, write_demos):
    values = np.random.default_rng(0).uniform(2, 3, (40, 2)).astype(np.float32)
    return train_tiny(
        write_demos([{"x": values[:, :1], "action": values[:, 1:]}]), preset="fast", env="Slider-v0", rollouts=2
    )


def test_nothing_is_clipped_to_a_box_that_the_demonstrations_leave(slider_run):
    # After three updates the policy is noise, so this is also the guard at work.
    assert 17.5 <= diffusion_policy.evaluate(slider_run.out, 2).mean_total_reward <= 32.5


@pytest.mark.parametrize(("recorded", "sent"), [(1, 1), (3, 2)])
def test_nor_for_a_policy_that_was_trained_without_the_environment(recorded, sent):
    class Steady(Policy):
        action = Feature("vector", (1,), low=(-1,), high=(recorded,))
        spec = Spec(observations={"x": Feature("vector", (1,))}, action=action)

        def predict(self, history, seed=None):
            return np.full((len(history["x"]), 8, 1), 2.0)

    assert diffusion_policy.evaluate(Steady(), 1, env="Slider-v0").score == sent


def test_success_that_is_not_reported_is_not_zero(slider_run, command):
    assert "success not reported" in command("eval", slider_run.out, "--episodes", 2, "--videos", 0, "--out", "a").out
    written = json.loads(Path("a/eval.json").read_text())
    assert (written["success_rate"], written["success_interval"], written["episodes"][0]["success"]) == (None,) * 3
    assert 'id="success">not reported' in Path("a/report.html").read_text()

    episodes = [each | {"success": False} for each in written["episodes"]]  # As version 0.1 wrote it.
    Path("b.json").write_text(
        json.dumps(written | {"success_rate": 0, "success_interval": [0, 0.66], "episodes": episodes})
    )
    assert read_result(Path("b.json")) == read_result(Path("a"))
    compared = command("compare", "a", "b.json").out
    assert "Success: not reported" in compared and "succeeds" not in compared
    assert json.loads(command("compare", "a", "b.json", "--json").out)["success_rate"] is None


def test_nor_in_training_or_practice(slider_run, tmp_path):
    options = {"steps": 2, "rollouts": 2, "checks": 1, "batch_size": 4, "threads": 1, "progress": False}
    practice = diffusion_policy.practise(slider_run.out, out=tmp_path, **options)
    keys = {key for run in (slider_run, practice) for record in run.metrics for key in record}
    assert {"score", "practice_total_reward"} <= keys and not [key for key in keys if "success" in key]


def test_arrays_are_matched_by_name_or_as_the_only_ones_of_their_kind():
    def matched(wanted, offered):
        features = {name: Feature("image" if shape[1:] else "vector", shape) for name, shape in wanted.items()}
        found = match_keys(Spec(observations=features, action=Feature("vector", (1,))), offered, {})[0]
        return {name: str(selection) for name, selection in found.items()}

    assert matched({"q": (3,), "cam": (8, 8, 3)}, {"x": (3,), "rgb": (8, 8, 3)}) == {"q": "x", "cam": "rgb"}
    with pytest.raises(UserError, match=r"""--env-keys '\{"hand": "goal"\}'"""):
        matched({"q": (7,), "hand": (3,)}, {"q": (7,), "goal": (3,)})
    with pytest.raises(UserError, match="--env-keys"):
        matched({"wrist": (8, 8, 3)}, {"top": (8, 8, 3), "side": (4, 4, 3)})


def test_a_folder_with_a_bundled_name_is_not_passed_over(slider_run, command, caplog):
    Path("pusht-state").mkdir()
    shutil.copytree(slider_run.out, "runs/pusht-state")
    assert diffusion_policy.load("pusht-state").spec.action_size == 2 and "For your run of that name" in caplog.text
    shutil.copytree(slider_run.out, "pusht-image")
    done = command("eval", "pusht-image")
    assert done.status == 2 and "./pusht-image for yours" in done.err
    assert diffusion_policy.load("./pusht-image").spec.action_size == 1
    assert diffusion_policy.load(done.err.split(", or ")[1].split(" for ours")[0]).spec.images == ["image"]
    Path("pusht-bundled").mkdir()
    with pytest.raises(UserError, match=r"\./pusht-bundled for yours"):
        diffusion_policy.open_data("pusht-bundled")


def test_a_real_arm_driven_by_velocities_stops_and_refuses_degrees(train_tiny, test_data):
    data = test_data / "samples/lerobot_v21_cr5_wrist"
    policy = diffusion_policy.load(train_tiny(data, preset="state").out)
    with diffusion_policy.open_data(data) as source:
        state = source.read("observation.state", 0, 1)[0]
    controller = policy.controller(0, on_late="hold", limits=True)
    with pytest.raises(UserError, match=r"'joint_0'\) of 'observation.state'"):
        controller.act({"observation.state": np.degrees(state)})
    moving = [controller.act({"observation.state": state}) for _ in range(8)][-1]
    policy.predict = None
    assert moving[:6].all() and controller.act({"observation.state": state}).tolist() == [0] * 6 + [moving[6]]


def test_a_quaternion_that_nobody_named_is_learnt_as_a_rotation(train_tiny, write_demos):
    turns = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
    turns /= np.linalg.norm(turns, axis=1, keepdims=True)
    policy = train_tiny(write_demos([{"x": turns[::-1, :2], "action": turns}]), preset="fast").policy
    assert np.linalg.norm(policy.predict({"x": turns[None, :2, :2]}), axis=2) == pytest.approx(1)
    controller = policy.controller(0, blend=2)
    sent = np.array([controller.act({"x": [0, 0]}) for _ in range(20)])
    assert ((sent[1:] * sent[:-1]).sum(1) >= 0).all()


@pytest.mark.parametrize("name", ["checkpoints/cameras", "exports/cameras", "checkpoints/offsets-xyzw"])
def test_a_stored_policy_knows_its_ranges_from_its_scaling_and_asks_what_they_cannot_tell(name, tmp_path):
    policy = diffusion_policy.load(unpack(name, tmp_path))
    with diffusion_policy.open_data(V1 / "arm.zarr.zip") as source:
        joints = source.read_all("joints")
    seen = policy.spec.observations["joints"]
    assert np.isin(np.float32([seen.low, seen.high]).round(3), joints.round(3)).all()
    policy.controller(limits=True)
    draft = '"last", ' * 7 if "offsets" in name else r"\?, " * 7
    with pytest.raises(UserError, match=rf"hold_action=\[{draft}\?\]"):
        policy.controller(on_late="hold")


def test_a_stored_export_that_pushes_holds_its_position(tmp_path):
    spec = diffusion_policy.load(unpack("exports/qmix", tmp_path)).spec
    assert (spec.action.roles, spec.action.low, spec.action.high) == (("position",) * 2, (0, 0), (512, 512))


def test_the_guards_leave_room_for_the_offsets_that_practice_learns(slider_run):
    config = slider_run.policy.config
    before, after = config.spec.action, replace(config, chooser=Choosing(offset=2)).outer_spec.action
    span = before.high[0] - before.low[0]
    assert after.low + after.high == pytest.approx((before.low[0] - span, before.high[0] + span))
    assert after.change[0] == pytest.approx(before.change[0] + span)
