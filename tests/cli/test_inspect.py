import json

import numpy as np
import pytest
from matplotlib.image import imread


def episodes(count=3, steps=40):
    generator = np.random.default_rng(0)
    return [
        {
            "cam": generator.integers(10, 200, (steps, 8, 12, 3), dtype=np.uint8),
            "joints": generator.random((steps, 3), np.float32),
            "action": generator.random((steps, 2), np.float32),
        }
        for _ in range(count)
    ]


def test_a_clean_dataset_has_its_counts_and_ranges_and_no_warning(command, write_demos):
    data = episodes()
    path = write_demos(data)
    summary = json.loads(command("inspect", path, "--json").out)
    assert (summary["episodes"], summary["steps"], summary["action"], summary["warnings"]) == (3, 120, "action", [])
    assert summary["features"]["cam"] == {"kind": "image", "shape": [8, 12, 3], "min": 10, "max": 199}
    assert summary["features"]["joints"]["max"] == np.concatenate([each["joints"] for each in data]).max(0).tolist()
    assert {"episodes: 3", "steps: 120", "warnings: none"} <= set(command("inspect", path).out.splitlines())


@pytest.mark.parametrize(
    ("key", "which", "where", "value", "warning"),
    [
        ("joints", [0, 1, 2], np.s_[:, 1], 5, "'joints' is constant in dimensions [1]"),
        ("joints", [1], np.s_[7, 0], np.nan, "NaN or infinity in episode 1"),
        ("action", [2], np.s_[0, 0], np.inf, "NaN or infinity in episode 2"),
        ("cam", [1], np.s_[5:25], 9, "'cam' is frozen for up to 20 steps in episodes [1]"),
        ("cam", [0, 1, 2], np.s_[:], 9, "every frame is the same"),
    ],
)
def test_a_fault_gives_one_warning(command, write_demos, key, which, where, value, warning):
    data = episodes()
    for index in which:
        data[index][key][where] = value
    done = command("inspect", write_demos(data), "--json", "--out", "pictures")
    (found,) = json.loads(done.out)["warnings"]
    assert done.status == 0 and warning in found


def test_a_robot_at_rest_is_not_a_frozen_camera(command, write_demos):
    data = episodes()
    for column in data[1].values():
        column[5:25] = column[5]
    assert json.loads(command("inspect", write_demos(data), "--json").out)["warnings"] == []


def test_short_episodes_and_an_unclear_action_are_warnings(command, write_demos):
    data = [{"a": each["action"], "b": each["joints"]} for each in episodes(2) + episodes(1, steps=5)]
    summary = json.loads(command("inspect", write_demos(data), "--json").out)
    assert summary["action"] is None
    assert "a (2,), b (3,)" in summary["warnings"][0] and "Episodes [2] are shorter" in summary["warnings"][1]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_pictures_show_the_frames_whatever_a_column_is_called(command, write_demos, tmp_path):
    name = "obs/$x_{$ \x1b[31m"
    data = [{name: each["cam"] * np.uint8([1, 0, 0]), "action": each["action"]} for each in episodes()]
    done = command("inspect", write_demos(data), "--out", "pictures")
    assert done.status == 0 and "\x1b" not in done.out
    actions, sheet, lengths = sorted((tmp_path / "pictures").iterdir())
    assert (actions.name, lengths.name) == ("actions.png", "lengths.png")
    red, green = imread(sheet).transpose(2, 0, 1)[:2]
    assert ((red > 0.1) & (green == 0)).mean() > 0.25
    assert command("inspect", "pusht-bundled", "--out", "pictures").status == 2


def test_pictures_begin_with_the_flagged_episodes(command, write_demos, tmp_path):
    """An even spread of the thirty would show neither of these, whose frames alone are pure green and pure blue."""
    data = episodes(30)
    data[8]["cam"] = data[8]["cam"] * np.uint8([0, 1, 0])
    data[19]["cam"], data[19]["joints"][7, 0] = data[19]["cam"] * np.uint8([0, 0, 1]), 1e6
    path = write_demos(data)
    summary = json.loads(command("inspect", path, "--json", "--out", "pictures").out)
    assert set(summary["flagged"]) == {8, 19} >= set(summary["skip_episodes"])
    red, green, blue = np.array_split(imread(tmp_path / "pictures/frames-0-cam.png"), 2)[0].transpose(2, 0, 1)[:3]
    assert min(((red == 0) & (one == 0) & (other > 0)).mean() for one, other in [(green, blue), (blue, green)]) > 0.1
    assert command("inspect", path).out.endswith(f"Next: diffusion-policy view {path} --episodes 8,19\n")


def test_real_datasets(command, human_zarr, test_data):
    human = json.loads(command("inspect", human_zarr, "--json").out)
    assert (human["episodes"], human["steps"], human["warnings"]) == (206, 25_650, [])
    egg = json.loads(command("inspect", test_data / "samples/dp3/egg.zarr", "--json").out)
    assert (egg["episodes"], egg["features"]["point_cloud"]["shape"]) == (3, [1024, 6])
