"""The robot's profile in training: which steps it reads, what is printed, and what the policy then does."""

import json

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import UserError

pytestmark = pytest.mark.usefixtures("blank_plots")


def turning(random, wraps=True):
    """Two joints, and a third that passes 360 degrees."""
    angles = [10, 20, 330] + random.normal(0, 3, 3) + np.linspace(0, 1, 81)[:, None] * [30, -15, 60 if wraps else 20]
    angles = np.float32(np.where([0, 0, 1], angles % 360, angles))
    return {"state": angles[:-1], "action": angles[1:]}


@pytest.fixture(scope="module")
def episodes():
    random = np.random.default_rng(0)
    return [turning(random) for _ in range(12)]


def test_an_angle_that_wraps_is_learnt_and_exported_on_its_circle(train_tiny, write_demos, episodes, tmp_path):
    pytest.importorskip("onnxruntime")
    policy = train_tiny(write_demos(episodes), steps=20, sampling_steps=1, prefix=False).policy
    history = {"state": np.float32([[[25, 12, 358.5], [25, 12, 359.25]], [[25, 12, 359.5], [25, 12, 0.25]]])}
    for each in (policy, diffusion_policy.export(policy, tmp_path / "onnx").policy):
        angles = each.predict(history, seed=0)[..., 2]
        assert ((angles >= 0) & (angles <= 360)).all() and np.abs((angles + 180) % 360 - 180).max() < 30
        assert each.spec.action.change[2] == pytest.approx(0.75, abs=1e-3)
    conditions = policy.condition({"state": np.float32([[[25, 12, 359.999]] * 2, [[25, 12, 0.001]] * 2])})
    assert conditions[0] == pytest.approx(conditions[1], abs=0.01)


def test_a_policys_own_mistakes_and_held_out_episodes_widen_no_bound(train_tiny, write_demos, episodes):
    marked = [each | {"intervention": np.zeros(80, bool)} for each in episodes]
    astray = {key: values.copy() for key, values in turning(np.random.default_rng(1)).items()}
    astray["action"][:20, 0] -= np.random.default_rng(0).uniform(0, 30, 20)
    alone = train_tiny(write_demos(marked), holdout=0).policy.spec.action
    both = train_tiny(
        write_demos([*marked, astray | {"intervention": np.arange(80) >= 20}]), holdout=0
    ).policy.spec.action
    assert both.change == pytest.approx(alone.change, rel=1e-3) and both.low[0] == alone.low[0]
    one = train_tiny(write_demos(episodes), max_episodes=1).policy.spec.action
    assert one.high[0] - one.low[0] == pytest.approx(30, abs=0.5)


def test_inspect_and_train_print_one_table_and_take_the_same_statements(
    train_tiny, write_demos, episodes, command, caplog
):
    caplog.set_level("INFO", "diffusion_policy")
    data = write_demos([each | {"action": np.c_[each["action"], np.arange(80) // 40 * 0.3]} for each in episodes])
    said = command("inspect", data).out
    assert "angle, wraps at 360" in said and "--profile 'action[3]=velocity'" in said
    said = command("inspect", data, "--profile", "action[3]=velocity").out
    table = said[said.index("profile:\n") + 9 : said.index("\nidle:")]
    policy = diffusion_policy.load(train_tiny(data, profile="action[3]=velocity", holdout=0).out)
    assert table in caplog.text and policy.spec.action.hold == ("last", "last", "last", 0)
    assert json.loads(command("inspect", data, "--json").out)["profile"]["action"]["roles"] == ["position"] * 3 + [None]


def test_a_policy_without_a_state_takes_its_roles_from_the_recorded_one(train_tiny, write_demos, episodes):
    frames = np.random.default_rng(0).integers(0, 256, (80, 16, 16, 3), np.uint8)
    action = train_tiny(write_demos([each | {"cam": frames} for each in episodes]), observe="cam").policy.spec.action
    assert action.roles == ("position",) * 3 and action.responses == (None,) * 3


def test_fine_tuning_keeps_the_network_and_guards_an_angle_that_only_now_wraps(train_tiny, write_demos, episodes):
    random = np.random.default_rng(1)
    first = train_tiny(write_demos([turning(random, wraps=False) for _ in range(12)]), profile="action[0]=gripper")
    policy = train_tiny(write_demos(episodes), init=first.out).policy
    (angle,) = policy.spec.action.rotations
    assert not angle.learnt and policy.spec.action.change[2] < 1
    with pytest.raises(UserError, match="decides rotations"):
        train_tiny(write_demos(episodes), init=first.out, rotations="action[2]=angle")
