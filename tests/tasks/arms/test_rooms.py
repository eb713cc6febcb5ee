"""The changes to the room, measured in the frames and the depth that the cameras give."""

import colorsys
from contextlib import closing

import cv2
import numpy as np
import pytest

from diffusion_policy.tasks.aloha.world import AlohaWorld
from diffusion_policy.tasks.arms.room import Room, parse_changes
from diffusion_policy.tasks.catalogue import make_task
from diffusion_policy.tasks.metaworld.world import MetaWorld


@pytest.fixture(scope="module")
def aloha():
    """ALOHA's camera looks straight down at a flat table, whose top is at a height of 0."""
    with closing(AlohaWorld()) as world:
        yield world


def first_frame(world, changes, seed):
    world.room = Room(parse_changes(changes))
    world.reset(seed)
    frame, depth = world.frame_and_depth(next(iter(world.cameras)))
    return frame.astype(float), depth


@pytest.mark.parametrize("suite", ["metaworld", "robomimic"])
def test_each_change_shows_depends_on_the_seed_alone_and_leaves_no_trace(suite):
    if suite == "robomimic":
        pytest.importorskip("robosuite")
    world = MetaWorld("push") if suite == "metaworld" else make_task("robomimic/lift", {}).world()
    world.cameras = world.cameras or {"film": world._film}
    with closing(world):
        plain, start = first_frame(world, [], 1)[0], world.snapshot()
        for change in ("camera", "clutter", "table", "light"):
            frame, other, again = (first_frame(world, change, seed)[0] for seed in (1, 2, 1))
            assert np.array_equal(frame, again) and not np.array_equal(frame, other)
            assert (frame != plain).any(axis=2).sum() > 30 and np.array_equal(world.snapshot(), start)
        np.testing.assert_array_equal(first_frame(world, [], 1)[0], plain)


@pytest.mark.parametrize(("change", "metres", "degrees"), [("camera", 0.05, 5), ("camera-far", 0.1, 10)])
def test_the_table_is_level_only_when_seen_from_the_moved_camera(aloha, change, metres, degrees):
    first_frame(aloha, [], 0)
    (fx, fy, cx, cy), pose = aloha.calibration("top")
    for seed in range(3):
        _, depth = first_frame(aloha, change, seed)
        shift_m, turn = aloha.appearance.camera_move
        assert np.linalg.norm(shift_m) == pytest.approx(metres)
        assert np.degrees(np.linalg.norm(cv2.Rodrigues(turn)[0])) == pytest.approx(degrees)
        rows, columns = np.nonzero(depth)
        rays = np.stack([(columns - cx) / fx, (rows - cy) / fy, np.ones(len(rows))], 1) * depth[rows, columns, None]
        moved, unmoved = rays @ (turn @ pose[:3, :3])[2] + shift_m[2], rays @ pose[2, :3]
        assert np.median(abs(moved + pose[2, 3])) < 0.002 and np.median(abs(unmoved + pose[2, 3])) > 0.005


def test_clutter_stands_on_the_table_away_from_the_cube_and_is_not_red(aloha):
    for seed in range(5):
        plain, plain_depth = first_frame(aloha, [], seed)
        frame, depth = first_frame(aloha, "clutter", seed)
        (fx, fy, cx, cy), pose = aloha.calibration("top")
        rows, columns = np.nonzero(depth < plain_depth - 0.005)
        rays = np.stack([(columns - cx) / fx, (rows - cy) / fy, np.ones(len(rows))], 1) * depth[rows, columns, None]
        points = rays @ pose[:3, :3].T + pose[:3, 3]
        assert len(aloha.appearance.clutter) == 4 and 0.039 < points[:, 2].max() < 0.082
        assert np.linalg.norm(points[:, :2] - aloha.data.body("box").xpos[:2], axis=1).min() > 0.14 - 0.04 * 2**0.5
        hues = [colorsys.rgb_to_hsv(*colour)[0] for colour in frame[rows, columns] if np.ptp(colour) > 30]
        assert min(hues) > 0.08 and max(hues) < 0.87 and (frame != plain).any(axis=2).mean() < 0.02


def test_the_light_casts_shadows_and_the_table_keeps_the_cube_as_it_is(aloha):
    plain, depth = first_frame(aloha, [], 1)
    cube, table = plain[..., 0] > plain[..., 1] + 100, cv2.erode(np.uint8(abs(depth - 0.8) < 0.002), None) > 0
    recoloured = first_frame(aloha, "table", 1)[0]
    assert np.array_equal(recoloured[cube], plain[cube]) and abs(recoloured - plain)[table].mean() > 20
    shade = (first_frame(aloha, "light", 1)[0] / plain.clip(1))[table][:, 1]
    assert 0.02 < (shade < 0.9 * np.median(shade)).mean() < 0.4


def test_a_task_keeps_the_colours_of_its_bins():
    with closing(MetaWorld("bin-picking")) as world:
        plain, recoloured = (first_frame(world, change, 1)[0] for change in ([], "table"))
    blue = plain[..., 2] > plain[..., :2].max(-1) + 100
    assert blue.sum() > 100 and np.array_equal(recoloured[blue], plain[blue])
