"""Depth and points, from a file to an action."""

import json
from contextlib import nullcontext

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import EpisodeWriter, PolicyServer, UserError, open_data
from diffusion_policy.runtime.guards import RangeCheck
from diffusion_policy.runtime.observations import conform


def scene(hand, block):
    """A camera 1 m above a table sees two square pillars. Depth is in millimetres."""
    depth = np.full((48, 64), 1000, np.uint16)
    for (x, y), height_mm, half in [(block, 50, 3), (hand, 200, 4)]:
        row, column = round(24 + 40 * y), round(32 + 40 * x)
        depth[row - half : row + half, column - half : column + half] -= height_mm
    depth[:2] = 0
    return depth


@pytest.fixture(scope="module")
def depth_episodes():
    generator, episodes = np.random.default_rng(0), []
    for _ in range(4):
        block = generator.uniform(-0.4, 0.4, 2)
        path = np.linspace(generator.uniform(-0.4, 0.4, 2), block, 21, dtype=np.float32)
        depth = np.stack([scene(hand, block) for hand in path[:-1]])
        options = {"depth_scale": 0.001, "crop": [(-1, -1, 0), (1, 1, 0.99)], "count": 128}
        clouds = np.stack([diffusion_policy.points_from_depth(each, (32, 32, 31.5, 23.5), **options) for each in depth])
        state = np.column_stack([np.linspace(0, 1, 20), path[:-1], np.full(20, 0.8)]).astype(np.float32)
        episodes.append({"depth": depth, "point_cloud": clouds, "state": state, "action": np.diff(path, axis=0)})
    return episodes


@pytest.fixture(scope="module")
def depth_run(write_demos, depth_episodes, train_tiny):
    data = write_demos(depth_episodes)
    return train_tiny(data, steps=5), data


@pytest.fixture
def seen(depth_episodes):
    return {key: np.stack([each[key][4:6] for each in depth_episodes]) for key in ("depth", "point_cloud", "state")}


def test_both_are_observed_by_default_and_the_hand_is_found_in_the_cloud(depth_run):
    config = depth_run[0].policy.config
    assert [each.kind for each in config.encoders] == ["depth", "points", "stage"]
    assert config.encoders[1].hand == 1


def test_a_real_dp3_dataset_trains_from_its_path_and_the_order_of_points_changes_nothing(test_data, tmp_path):
    data = test_data / "samples/dp3/egg.zarr"
    policy = diffusion_policy.train(data, out=tmp_path, steps=3, progress=False, device="cpu", threads=1).policy
    with open_data(data) as source:
        history = {key: source.read(key, 10, 12)[None] for key in policy.spec.observations}
        other = source.read("point_cloud", 60, 62)[None]
    chunk, shuffled = policy.predict(history, seed=0), np.random.default_rng(0).permutation(history["point_cloud"], 2)
    assert np.array_equal(policy.predict(history | {"point_cloud": shuffled}, seed=0), chunk)
    assert not np.array_equal(policy.predict(history | {"point_cloud": other}, seed=0), chunk)


def test_a_millimetre_of_depth_reaches_the_network(depth_run, seen):
    policy, nearer = depth_run[0].policy, seen["depth"] - (seen["depth"] == 950).astype(np.uint16)
    assert not np.array_equal(policy.condition(seen), policy.condition(seen | {"depth": nearer}))


def test_holes_and_bad_points_mean_the_same_however_they_are_written(depth_run, seen):
    policy = depth_run[0].policy
    depth = np.where(seen["depth"] > 0, seen["depth"], np.nan)[..., None]
    clouds = [
        [np.vstack([each[each.any(1)], np.full((n, 3), np.nan)]) for n, each in enumerate(row)]
        for row in seen["point_cloud"]
    ]
    assert np.array_equal(
        policy.predict(seen | {"depth": depth, "point_cloud": clouds}, seed=0), policy.predict(seen, seed=0)
    )


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("point_cloud", lambda cloud: cloud[:0], "no finite point"),
        ("point_cloud", lambda cloud: np.nan * cloud, "no finite point"),
        ("point_cloud", lambda cloud: np.hstack([cloud, cloud]), r"x, y and z: \(points, 3\)"),
        ("point_cloud", lambda cloud: 1000 * cloud, "radius .* units"),
        ("depth", lambda depth: 0 * depth, "all holes"),
        ("depth", lambda depth: depth / 1000, "median depth .* units"),
    ],
)
def test_a_controller_refuses_what_shows_nothing_or_is_in_other_units(depth_run, seen, key, spoil, message):
    controller, step = depth_run[0].policy.controller(0), {name: values[0, 0] for name, values in seen.items()}
    with pytest.raises(UserError, match=message):
        controller.act(step | {key: spoil(step[key])})
    assert np.isfinite(controller.act(step | {"point_cloud": step["point_cloud"][:40]})).all()


def test_onnx_and_the_server_act_as_torch_does(depth_run, seen, tmp_path):
    policy = depth_run[0].policy
    exported = diffusion_policy.export(policy, tmp_path).policy
    seen["point_cloud"] = seen["point_cloud"][:, :, :70]
    with PolicyServer(exported, port=0) as server, diffusion_policy.load(server.url) as remote:
        assert remote.predict(seen, seed=range(4)) == pytest.approx(policy.predict(seen, seed=range(4)), abs=1e-5)


def test_streamed_frames_train_as_those_in_memory_do(depth_run, train_tiny, seen):
    streamed = train_tiny(depth_run[1], steps=5, frames_in_memory_gb=0).policy
    assert np.array_equal(streamed.predict(seen, seed=0), depth_run[0].policy.predict(seen, seed=0))


def test_a_recording_keeps_its_units_through_convert_and_is_drawn_and_measured(depth_run, depth_episodes, command):
    zarr = pytest.importorskip("zarr")
    with EpisodeWriter("robot.zarr") as writer:
        for episode in depth_episodes[:2]:
            for step in range(20):
                row = {key: values[step] for key, values in episode.items()}
                depth = np.where(row["depth"] > 0, row["depth"] + 0.25, np.nan).astype(np.float32)
                writer.add(
                    row
                    | {"depth": depth, "point_cloud": row["point_cloud"][: 128 * (step != 7) - step % 5 * (step != 7)]}
                )
            writer.end_episode()
        with pytest.raises(UserError, match="256 points"):
            writer.add(row | {"point_cloud": np.ones((256, 3))})
    assert command("convert", "robot.zarr", "copy.zarr").status == 0
    assert np.array_equal(zarr.open("copy.zarr/data/depth")[-1], depth, equal_nan=True)

    summary = json.loads(command("inspect", "copy.zarr", "--json", "--out", "pictures").out)
    assert summary["features"]["depth"] | {"min": 0} == {"kind": "depth", "shape": [48, 64], "min": 0, "max": 1000.25}
    assert any("'point_cloud' is empty in 2 steps" in text for text in summary["warnings"])
    assert sum("frames-" in path for path in summary["pictures"]) == 2
    result = diffusion_policy.evaluate_on_data(depth_run[0].policy, "copy.zarr", progress=False)
    assert result.shuffled_camera_errors.keys() == {"depth", "point_cloud"}


def test_hdf5_depth_has_its_channel_dropped_and_keypoints_are_no_cloud(tmp_path):
    h5py, depth = pytest.importorskip("h5py"), np.random.default_rng(0).uniform(0.5, 2, (5, 8, 8, 1)).astype("f4")
    columns = {"actions": np.ones((5, 2)), "obs/agentview_depth": depth, "obs/keypoints": np.ones((5, 80, 3))}
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for key, values in columns.items():
            file[f"data/demo_0/{key}"] = values
    with open_data(tmp_path / "demos.hdf5") as source:
        assert np.array_equal(source.read_all("obs/agentview_depth"), depth[..., 0])
        assert source.columns["obs/keypoints"].kind == "other"


def test_a_sensor_that_recorded_nothing_stops_training(write_demos, depth_episodes, train_tiny):
    with pytest.raises(UserError, match=r"'depth' .* is empty in every step"):
        train_tiny(write_demos([each | {"depth": 0 * each["depth"]} for each in depth_episodes]))


def test_a_cloud_of_one_colour_still_gives_distinct_keypoints(write_demos, depth_episodes, train_tiny):
    import torch

    clouds = [each["point_cloud"] for each in depth_episodes]
    white = [np.concatenate([each, np.full_like(each, 255)], -1) for each in clouds]
    data = write_demos(
        [{"cloud": cloud, "action": each["action"]} for cloud, each in zip(white, depth_episodes, strict=True)]
    )
    encoder = train_tiny(data).policy.network.encoders[0].train()
    keypoints = encoder({"cloud": torch.from_numpy(white[0][:, None])})[:, :48].unflatten(1, (16, 3))
    assert keypoints.std(1).sum(1).min() > 1e-3


SPOILED = {
    "depth in tenths of a millimetre": ("depth", lambda depth: depth * 10, "median depth", True),
    "depth in quarters of a millimetre": ("depth", lambda depth: depth * 4, "median depth", False),
    "one pixel": ("depth", lambda depth: depth * (np.arange(depth.size).reshape(depth.shape) == 333), "empty", True),
    "one point": ("point_cloud", lambda cloud: cloud[:1], "empty", True),
    "one point many times": ("point_cloud", lambda cloud: cloud[:1].repeat(128, 0), "empty", True),
    "another frame": ("point_cloud", lambda cloud: cloud[cloud.any(1)] + np.array([5, 0, 0]), "away from every", False),
}


@pytest.mark.parametrize("case", SPOILED)
def test_a_controller_refuses_a_sensor_that_is_nearly_blind_or_elsewhere(depth_run, depth_episodes, case):
    (name, spoil, message, known_to_format_2), policy = SPOILED[case], depth_run[0].policy
    step = {key: values[3] for key, values in depth_episodes[0].items()}
    spoiled = step | {name: spoil(step[name])}
    with pytest.raises(UserError, match=message):
        policy.controller().act(spoiled)
    without_extents = RangeCheck(policy.spec)
    without_extents.check(conform(policy.spec, step, history=False), "")
    with pytest.raises(UserError, match=message) if known_to_format_2 else nullcontext():
        without_extents.check(conform(policy.spec, spoiled, history=False), "")


def test_it_takes_every_frame_of_a_real_recording_that_it_was_not_trained_on(train_tiny, test_data):
    path = test_data / "samples/dp3/egg.zarr"
    controller = train_tiny(path, steps=1, episodes=0).policy.controller(on_alarm=None)
    with diffusion_policy.open_data(path, skip_episodes=0) as source:
        columns = {name: source.read_all(name) for name in controller.policy.spec.observations}
    for row in range(0, source.steps, 5):
        assert np.isfinite(controller.act({name: values[row] for name, values in columns.items()})).all()


def test_a_depth_policy_is_shown_around_a_frame_that_is_empty(
    depth_run, depth_episodes, write_demos, read_rrd, tmp_path
):
    episode = depth_episodes[0] | {"depth": depth_episodes[0]["depth"] * (np.arange(20) != 9)[:, None, None]}
    viewed = diffusion_policy.view(write_demos([episode]), policy=depth_run[0].policy, save=tmp_path / "a.rrd")
    assert [each.step for each in viewed.events[0] if each.kind == "error"] == [9]
    (saved,) = read_rrd(viewed.path).values()
    crop = next(entity for entity in saved.rows if entity.startswith("/crops/depth/"))
    assert saved.column(crop, "EncodedImage:blob")[0] == [step for step in range(20) if step != 9]
