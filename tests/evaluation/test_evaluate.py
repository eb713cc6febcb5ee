import json
from itertools import combinations

import av
import numpy as np
import pytest

from diffusion_policy import UserError, evaluate
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS, REPORTING_SEEDS, SELECTION_SEEDS
from pusht_sim import PushTEnv
from pusht_sim.geometry import to_world

pytestmark = pytest.mark.usefixtures("short_episodes")


def test_recording_selection_and_reporting_share_no_seed(state_run):
    for first, second in combinations([RECORDING_SEEDS, SELECTION_SEEDS, REPORTING_SEEDS], 2):
        assert first.stop <= second.start
    assert [episode.seed for episode in evaluate(state_run.policy, 2).episodes] == [100_000, 100_001]


def test_the_result_file_holds_each_figure_its_interval_and_the_protocol(state_run, tmp_path, short_episodes):
    goal = PushTEnv(legacy=True).reset(seed=50_001)[0][2:].tolist()
    options = {"env_kwargs": {"goal_pose": goal}, "sampling_steps": 2, "videos": 0}
    result = evaluate(state_run.out, 4, seed=50_000, out=tmp_path, **options)
    saved = json.loads((tmp_path / "eval.json").read_text())
    episodes = saved["episodes"]
    assert [episode["seed"] for episode in episodes] == list(range(50_000, 50_004))
    assert episodes[1] == {"seed": 50_001, "score": 1, "success": True, "length": 1, "total_reward": 1, "task": None}
    for figure, key in [("score", "score"), ("success_rate", "success"), ("mean_length", "length")]:
        assert (
            saved[figure] == getattr(result, figure) == pytest.approx(np.mean([episode[key] for episode in episodes]))
        )
    for figure, interval in [("score", "score_interval"), ("success_rate", "success_interval")]:
        assert saved[interval][0] < saved[figure] < saved[interval][1]
    protocol = saved["protocol"]
    expected = {"first_seed": 50_000, "max_steps": short_episodes, "simulator": "reference", "sampling_steps": 2}
    assert protocol.items() >= expected.items()
    assert (protocol["env_kwargs"]["legacy"], protocol["env_kwargs"]["goal_pose"]) == (True, goal)


def test_a_checkpoint_remembers_its_environment(train_tiny, pusht_zarr):
    run = train_tiny(pusht_zarr, preset="state", env_kwargs={"goal_pose": np.array([200, 220, 0.5])})
    options = evaluate(run.out, 1, seed=50_000, env_kwargs={"legacy": False}).protocol["env_kwargs"]
    assert (options["goal_pose"], options["legacy"]) == ([200, 220, 0.5], False)


def test_videos_are_h264_and_show_every_step(state_run, tmp_path, short_episodes):
    result = evaluate(state_run.policy, 1, seed=50_000, out=tmp_path, videos=2)
    assert list(result.videos) == list((tmp_path / "videos").iterdir()) == [tmp_path / "videos/seed-50000.mp4"]
    with av.open(str(result.videos[0])) as video:
        stream = video.streams.video[0]
        assert (stream.codec_context.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 10)
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(stream)]
    assert len(frames) == short_episodes + 10  # The last scene is held for a second.
    env = PushTEnv(legacy=True, render_size=512)
    x, y = np.int64(to_world([(0, 15)], env.reset(seed=50_000)[0][2:])[0])  # In the block, clear of the plan.
    assert frames[0].shape == (512, 512, 3)
    assert np.abs(frames[0] - env.render().astype(float)).mean() < 4
    np.testing.assert_allclose(frames[0][y, x].astype(int), env.render()[y, x].astype(int), atol=20)


def test_scores_are_written_first_and_survive_a_missing_encoder(state_run, tmp_path, monkeypatch, caplog, files_in):
    scored_first = []

    def open_without_encoder(*_):
        scored_first.append((tmp_path / "eval.json").is_file())
        av.Codec("no-such-encoder", "w")

    monkeypatch.setattr(av, "open", open_without_encoder)
    result = evaluate(state_run.policy, 2, seed=50_000, out=tmp_path)
    assert (scored_first, result.videos, sorted(files_in(tmp_path))) == ([True], (), ["eval.json", "report.html"])
    assert "H.264" in caplog.text


def test_videos_need_a_folder(state_run):
    with pytest.raises(UserError, match="out="):
        evaluate(state_run.policy, 1, videos=1)


@pytest.mark.parametrize("policy", ["pusht-state", "pusht-image"])
def test_the_fast_simulator_plays_the_references_episodes(policy, monkeypatch):
    monkeypatch.setattr("diffusion_policy.tasks.pusht.task.PushT.max_steps", 60)
    reference, fast = (evaluate(policy, 12, seed=50_000, sim=sim, progress=False) for sim in ("reference", "fast"))
    assert fast.protocol["simulator"] == "fast"
    # A jam against a wall, or a difference in the last bits that grows, sends a few episodes their own way.
    pairs = zip(reference.episodes, fast.episodes, strict=True)
    assert sum(one.length == other.length and abs(one.score - other.score) < 1e-3 for one, other in pairs) >= 8


def test_the_fast_simulator_refuses_what_it_cannot_simulate():
    with pytest.raises(UserError, match="--sim reference"):
        evaluate("pusht-state", 1, sim="fast", env_kwargs={"damping": 0.5})
