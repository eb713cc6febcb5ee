"""The suites by their names, as data and as environments."""

import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.deploy.export import sample_history
from diffusion_policy.runtime.predictor import plan_seed
from diffusion_policy.spec import Feature, Spec
from diffusion_policy.tasks.arms.demonstrations import cached_dataset
from diffusion_policy.tasks.arms.renderer import Renderer
from diffusion_policy.tasks.arms.room import Nudge
from diffusion_policy.tasks.named_data import absolute_data
from diffusion_policy.training.run import torch_state

NAME, CHUNK = "metaworld/handle-press", 4


class Replay:
    """Plays episode n's recorded actions on seed n, and keeps what it was shown."""

    about = {"frames_read": 1}  # noqa: RUF012
    observations = {"image": Feature("image", (128, 128, 3)), "hand": Feature("vector", (9,))}  # noqa: RUF012
    spec = Spec(observations=observations, action=Feature("vector", (4,)), pred_horizon=CHUNK + 1, action_horizon=CHUNK)

    def __init__(self, source):
        self.actions, starts, self.shown = source.read_all("action"), [0, *source.episode_ends[:-1]], {}
        self.rows = {plan_seed(n, plan): start + CHUNK * plan for n, start in enumerate(starts) for plan in range(50)}

    def predict(self, history, seed, **options):
        row = self.rows[seed[0]]
        self.shown[row] = {name: values[0] for name, values in history.items()}
        return self.actions[None, row : row + CHUNK]


@pytest.fixture
def source(two_demonstrations, monkeypatch):
    with two_demonstrations(NAME, monkeypatch) as source:
        yield source


def replayed(source, cores, **options):
    policy = Replay(source)
    with torch_state(cores, torch.device("cpu")):
        return diffusion_policy.evaluate(policy, 2, seed=0, env=NAME, progress=False, **options), policy.shown


@pytest.mark.parametrize("cores", [1, 2])
def test_replayed_demonstrations_see_their_own_frames_and_succeed(source, cores, monkeypatch):
    draws, draw = [], Renderer.draw
    monkeypatch.setattr(Renderer, "draw", lambda *arguments: draws.append(1) or draw(*arguments))
    result, shown = replayed(source, cores)
    lengths = np.diff(source.episode_ends, prepend=0) - 10
    assert [(episode.success, episode.length) for episode in result.episodes] == [(True, n) for n in lengths]
    assert len(shown) == sum(math.ceil(length / CHUNK) for length in lengths)
    assert len(draws) == (len(shown) if cores == 1 else 0)  # One a chunk, and with two cores none in this process.
    frames, hand = source.read_all("image"), source.read_all("hand")
    for row, history in shown.items():
        np.testing.assert_array_equal(history["image"][-1], frames[row])
        np.testing.assert_array_equal(history["hand"], hand[[row - (row not in (0, source.episode_ends[0])), row]])


def test_a_nudge_changes_the_frames_and_nothing_else(source):
    result, shown = replayed(source, 1, env_kwargs={"nudged": True})
    assert result.success_rate == 1 and result.protocol["env_kwargs"]["nudged"]
    np.testing.assert_array_equal(shown[0]["hand"][-1], source.read("hand", 0, 1)[0])
    plain, nudged = source.read("image", 0, 1)[0].astype(float), shown[0]["image"][-1].astype(float)
    sky, table = np.s_[:12, 64:], np.s_[100:, :40]
    assert plain[sky].std(axis=(0, 1)).max() < 1 and nudged[sky].std(axis=(0, 1)) == pytest.approx(5, abs=0.5)
    assert abs(nudged[table].mean() / plain[table].mean() - 1) == pytest.approx(0.2, abs=0.03)
    arm = [(frame[..., 0] > 2.5 * frame[..., 1] + 20) for frame in (plain, nudged)]
    assert 0.3 < math.dist(*(np.argwhere(mask).mean(axis=0) for mask in arm)) < 6


def test_a_changed_room_is_played_with_the_same_physics(source):
    result, shown = replayed(source, 1, env_kwargs={"changed": "all"})
    assert [episode.length for episode in result.episodes] == list(np.diff(source.episode_ends, prepend=0) - 10)
    assert result.protocol["env_kwargs"]["changed"] == ["camera", "clutter", "light", "table"]
    for row, history in shown.items():
        np.testing.assert_array_equal(history["hand"][-1], source.read("hand", row, row + 1)[0])
        assert np.abs(history["image"][-1] - source.read("image", row, row + 1)[0].astype(float)).mean() > 10


def test_every_second_demonstration_is_recorded_with_the_camera_moved(source, two_demonstrations, monkeypatch):
    name = f"moved:{NAME}"
    assert absolute_data(name) == name
    with two_demonstrations(name, monkeypatch) as moved:
        assert all(np.array_equal(moved.read_all(key), source.read_all(key)) for key in ("hand", "action"))
        same = (moved.read_all("image") == source.read_all("image")).all(axis=(1, 2, 3))
    np.testing.assert_array_equal(same, np.arange(source.steps) < source.episode_ends[0])


def test_a_nudge_always_has_its_full_size():
    nudges = [Nudge(seed) for seed in range(20)]
    assert [np.linalg.norm(nudge.shift_m) for nudge in nudges] == pytest.approx([0.01] * 20)
    assert [math.degrees(math.acos((np.trace(nudge.turn) - 1) / 2)) for nudge in nudges] == pytest.approx([1] * 20)
    assert {nudge.light for nudge in nudges} == {0.8, 1.2}


def test_a_policy_knows_the_environment_of_its_data(two_demonstrations, train_tiny, monkeypatch, blank_plots):
    with two_demonstrations(name := "metaworld-joints/handle-press", monkeypatch) as source:
        assert source.attributes["source"] == "scripted"
    policy = train_tiny(name, preset="fast").policy
    assert policy.config.environment.id == name and policy.spec.control_hz == 80
    assert {key: each.shape for key, each in policy.spec.observations.items()} == {
        "image": (128, 128, 3),
        "joints": (8,),
    }
    starts = sample_history(policy)["image"][:, -1]  # An export is checked on these, and an arm has one at a time.
    assert len(starts) == 16 and len(np.unique(starts, axis=0)) > 1


def test_data_that_two_ask_for_at_once_is_made_once_and_a_failure_leaves_none():
    made = []

    def episodes(fail=False):
        made.append(fail)
        yield {"action": np.ones((3, 2), np.float32)}
        time.sleep(0.2)
        if fail:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_dataset("test/once", episodes(fail=True), 1, {})
    with ThreadPoolExecutor(2) as pool:
        (path,) = set(pool.map(lambda _: cached_dataset("test/once", episodes(), 1, {}), range(2)))
    with diffusion_policy.open_data(path) as source:
        assert made == [True, False] and source.steps == 3


def test_a_folder_that_is_named_like_a_suite_stays_a_path(command, pusht_zarr, tmp_path):
    (tmp_path / "metaworld").mkdir()
    (tmp_path / "metaworld/push").symlink_to(pusht_zarr)
    with diffusion_policy.open_data("metaworld/push") as source:
        assert "img" in source.columns


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "--data", "metaworld/pick_place"], "try pick-place"),
        (["eval", "pusht-state", "--env", NAME, "--env-kwargs", '{"nudge": true}'], "takes nudged"),
        (["eval", "pusht-state", "--env", NAME, "--env-kwargs", '{"nudged": "no"}'], "true or false"),
        (["eval", "pusht-state", "--env", NAME, "--env-kwargs", '{"changed": true}'], "one of camera, camera-far"),
        (["train", "--data", "moved:pusht-bundled"], "cannot be moved"),
        (["eval", "pusht-state", "--env", NAME], "takes 4"),
    ],
)
def test_mistakes(command, words, message):
    done = command(*words)
    assert done.status == 2 and message in done.err


@pytest.mark.parametrize(
    ("env", "module", "remedy"),
    [(NAME, "metaworld.env_dict", 'pip install ".[arms]"'), ("robomimic/square", "robosuite", "--no-deps robosuite")],
)
def test_a_missing_simulator_names_its_install(command, monkeypatch, env, module, remedy):
    monkeypatch.setitem(sys.modules, module, None)
    done = command("eval", "pusht-state", "--env", env)
    assert done.status == 2 and remedy in done.err
