import json
import sys

import av
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import diffusion_policy
from diffusion_policy import Feature, Policy, Spec, UserError, evaluate
from diffusion_policy.tasks.catalogue import make_task
from diffusion_policy.tasks.gym_task import import_env_module

PAIR = spaces.Box(-9, 9, (2,), np.float64)


class Walker(gymnasium.Env):
    """Starts at its seed modulo 4 and walks by its action. It succeeds at 0, and falls off at 3."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    action_space = spaces.Box(-1, 1, (1,), np.float64)
    observation_space = spaces.Dict(body=spaces.Dict(place=PAIR, decoy=PAIR), view=spaces.Box(0, 1, (3, 5, 7)))

    def __init__(self, render_mode=None, stride=1):
        self.stride = stride

    def observe(self):
        return {"body": {"place": np.array([7.0, self.x]), "decoy": np.zeros(2)}, "view": np.ones((3, 5, 7), "f4")}

    def reset(self, *, seed=None, options=None):
        self.x = seed % 4
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        fell, self.x = self.x == 3, self.x + self.stride * action[0]
        return self.observe(), -abs(self.x), fell, False, {"is_success": self.x == 0}

    def render(self):
        return np.full((33, 45, 3), 100 * abs(self.x), np.uint8)


gymnasium.register("Walker-v0", Walker, max_episode_steps=4)


class Homing(Policy):
    spec = Spec(
        observations={"x": Feature("vector", (1,)), "cam": Feature("image", (5, 7, 3))},
        action=Feature("vector", (1,)),
        action_horizon=1,
    )

    def predict(self, history, seed=None):
        assert history["cam"].shape[1:] == (2, 5, 7, 3)
        return -5 * history["x"][:, -1:]


def test_episodes_follow_the_environments_own_rules(tmp_path):
    result = evaluate(Homing(), 4, env="Walker-v0", env_keys={"x": "body/place[1]"}, out=tmp_path, batch_size=3)
    outcomes = [(each.success, each.length, each.score, each.total_reward) for each in result.episodes]
    assert outcomes == [(True, 4, 0, 0), (True, 4, 0, 0), (True, 4, 0, -1), (False, 1, -2, -2)]
    assert result.protocol["env_keys"] == {"x": "body/place[1:2]", "cam": "view"}
    with av.open(str(tmp_path / "videos/seed-100002.mp4")) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    np.testing.assert_allclose([frame[-1, -1, 0] for frame in frames[:3]], [200, 100, 0], atol=6)
    assert frames[0].shape[1] > 256 and "Walker-v0" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env": "Walker-v0"}, r"'x' \(1,\).*body/place \(2,\).*--env-keys"),
        ({"env": "Walker-v0", "env_keys": {"y": "view"}}, "names 'y'"),
        ({"env": "Walker-v0", "env_kwargs": {"nope": 1}}, "Cannot make"),
        ({"env": "Walker-v0", "sim": "fast"}, "has no fast simulator"),
        ({"env": "CartPole-v1"}, "flat Box"),
        ({"env": "Walkr-v0"}, "no environment"),
        ({"env": "absent_package/Task-v0"}, "Cannot import"),
    ],
)
def test_a_mismatch_is_explained(options, cause):
    with pytest.raises(UserError, match=cause):
        evaluate(Homing(), 1, **options)


@pytest.fixture(scope="module")
def pendulum_run(train_tiny, write_demos):
    values = np.random.default_rng(0).uniform(-1, 1, (40, 4)).astype(np.float32)
    data = write_demos([{"sensors": values[:, :3], "action": values[:, 3:]}])
    return train_tiny(data, preset="fast", env="Pendulum-v1", env_kwargs={"max_episode_steps": 10}, rollouts=2)


def test_a_box_environment_is_remembered_and_checked_in_training(pendulum_run):
    assert pendulum_run.metrics[-1]["mean_total_reward"] < 0 and pendulum_run.policy.spec.action_high == (2,)
    assert evaluate(pendulum_run.out, 2).mean_length == 10


def test_a_checkpoint_cannot_import_a_module_but_its_user_can(pendulum_run, command, tmp_path, monkeypatch):
    (tmp_path / "my_robot.py").write_text("open('imported', 'w').close()")
    (tmp_path / "policy").mkdir()
    for file in (pendulum_run.out / "checkpoint").iterdir():
        (tmp_path / "policy" / file.name).write_bytes(file.read_bytes())
    config = json.loads((tmp_path / "policy/config.json").read_text())
    config["environment"]["id"] = "my_robot:Pendulum-v1"
    (tmp_path / "policy/config.json").write_text(json.dumps(config))
    monkeypatch.syspath_prepend(tmp_path)
    done = command("eval", "policy", "--episodes", 1, "--videos", 0)
    assert done.status == 2 and "give the same id with --env" in done.err and not (tmp_path / "imported").exists()
    assert command("eval", "policy", "--episodes", 1, "--videos", 0, "--env", "my_robot:Pendulum-v1").status == 0
    assert sys.modules.pop("my_robot") and (tmp_path / "imported").exists()


def test_pusht_as_an_unknown_task_plays_with_a_key_mapping(train_tiny, pusht_zarr, short_episodes):
    run = train_tiny(pusht_zarr, preset="fast", env="none", observe=["img", "state[0:2]"])
    with pytest.raises(UserError, match="--data"):
        evaluate(run.policy, 1)
    mapped = evaluate(run.policy, 2, seed=50_000, env="pusht", env_keys={"img": "image", "state[0:2]": "agent_pos"})
    assert mapped.episodes == diffusion_policy.evaluate(run.policy, 2, seed=50_000, env="pusht").episodes


def test_a_file_may_not_name_a_module_inside_a_package():
    with pytest.raises(UserError, match="may not choose what is imported"):
        make_task("gymnasium.envs.mujoco.ant_v4:Ant-v4", {})


def test_an_array_of_points_keeps_its_shape_unless_the_policy_wants_it_flat():
    class Cloud(Walker):
        observation_space = spaces.Dict(cloud=spaces.Box(0, 12, (4, 3)), place=PAIR)

        def observe(self):
            return {"cloud": np.arange(12.0).reshape(4, 3), "place": np.array([7.0, 8.0])}

    def shown(size, **keys):
        spec = Spec(observations={"x": Feature("vector", (size,))}, action=Feature("vector", (1,)))
        simulator = make_task("Cloud-v0", {}, keys).simulator(spec, None)
        simulator.reset([0])
        return simulator.observe(np.array([0]))["x"].tolist()

    gymnasium.register("Cloud-v0", Cloud, max_episode_steps=4)
    assert shown(2) == [[7, 8]]  # The points are no second vector to choose from.
    assert shown(12, x="cloud") == [list(range(12))] and shown(3, x="cloud[3:6]") == [[3, 4, 5]]
    with pytest.raises(UserError, match=r"cloud \(4, 3\)"):
        shown(5)


def test_importing_an_environment_leaves_the_path_entries_that_its_module_added(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", before := [str(tmp_path), *sys.path])
    expected = [*before, "assets"]
    (tmp_path / "adds_a_path.py").write_text("import sys; sys.path.append('assets')")
    import_env_module("adds_a_path:Any-v0")
    assert sys.path == expected
