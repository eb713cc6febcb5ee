"""Each row gets its own frame, or a message names the episode."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.subset import as_ranges
from diffusion_policy.errors import DataError

VERSIONS = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def assert_own_frames(parts, steps=42):
    with open_source(parts.write()) as source:
        assert source.steps == steps
        assert_array_equal(source.read_all(parts.camera)[:, 0, 0, 0], source.read_all("action")[:, 0])
        return source.warnings


def assert_refused(parts, episodes, cause):
    """Those episodes are named and never read. All others get their own frames."""
    with open_source(parts.write()) as source:
        with pytest.raises(DataError, match=rf"{cause}.*--skip-episodes {as_ranges(episodes)}\.$"):
            source.read_all(parts.camera)
        for number in episodes:
            start = [0, *source.episode_ends][source.episode_numbers.tolist().index(number)]
            with pytest.raises(DataError, match=f"Episode {number}"):
                source.read(parts.camera, start, start + 1)
        if len(episodes) == len(source.episode_ends):
            return
    with open_source(parts.root, skip_episodes=episodes) as rest:
        assert_array_equal(rest.read_all(parts.camera)[:, 0, 0, 0], rest.read_all("action")[:, 0])


def shift(parts, episodes, seconds, ends=("from", "to")):
    for episode in episodes:
        for end in ends:
            parts.records[episode][f"videos/{parts.camera}/{end}_timestamp"] += seconds


def refilm(parts, file, levels, fps=10):
    parts.videos[list(parts.videos)[file]] = {"frames": parts.show(levels), "times_s": np.arange(len(levels)) / fps}
    if parts.info["codebase_version"] == "v3.0":
        parts.records[file][f"videos/{parts.camera}/to_timestamp"] = len(levels) / fps


def keep_rows(parts, file, rows):
    name = list(parts.tables)[file]
    parts.tables[name] = {key: values[rows] for key, values in parts.tables[name].items()}


@VERSIONS
@pytest.mark.parametrize("extra", [2, 6])
def test_a_video_that_begins_with_a_discarded_take(draft, version, extra):
    parts = draft(version, together=1)
    refilm(parts, 1, [200] * extra + list(range(10, 22)))
    assert_refused(parts, [1], f"Episode 1 has 12 rows and {12 + extra} frames")


@VERSIONS
def test_one_frame_to_spare_is_no_fault_and_one_too_few_is(draft, version):
    parts = draft(version, together=1)
    refilm(parts, 1, range(10, 23))
    assert assert_own_frames(parts) == []
    refilm(parts, 1, range(10, 21))
    assert_refused(parts, [1], "12 rows and 11 frames")


def test_a_short_span_also_casts_doubt_on_the_episodes_that_it_moved(draft):
    parts = draft()
    shift(parts, [1], -0.4, ["to"])
    shift(parts, [2, 3], -0.4)
    assert_refused(parts, [1, 2, 3], "Episode 1 has 12 rows and 8 frames")


def test_a_short_span_whose_frames_are_really_lost_moves_nobody(draft):
    parts = draft()
    refilm(parts, 0, np.r_[0:18, 22:42])
    parts.records[0][f"videos/{parts.camera}/to_timestamp"] = 1.0
    shift(parts, [1], -0.4, ["to"])
    shift(parts, [2, 3], -0.4)
    assert_refused(parts, [1], "12 rows and 8 frames")


@pytest.mark.parametrize(("moved", "seconds", "named"), [([2, 3], -2.2, [2, 3]), ([3], -0.1, [3])])
def test_spans_that_overlap(draft, moved, seconds, named):
    parts = draft()
    shift(parts, moved, seconds)
    assert_refused(parts, named, "claims frames that episode")


def test_a_stale_video_index(draft):
    parts = draft(together=2, lengths=(10, 10, 10, 10))
    parts.records[3][f"videos/{parts.camera}/file_index"] = 0
    assert_refused(parts, [1, 3], "claims frames")


def test_episodes_may_lie_in_any_order(draft):
    parts = draft(lengths=(10, 10))
    refilm(parts, 0, np.r_[10:20, 0:10])
    shift(parts, [0], 1, ["from"])
    shift(parts, [1], -1)
    assert assert_own_frames(parts, 20) == []


@pytest.mark.parametrize("seconds", [-0.025, 0.025, 0.012])
@pytest.mark.parametrize("growing", [False, True])
def test_starts_that_drift(draft, seconds, growing):
    parts = draft(fps=30)
    for episode in (1, 2, 3) if growing else (3,):
        shift(parts, range(episode, 4), seconds)
    assert assert_own_frames(parts) == []


def test_a_start_that_drifts_where_the_frames_cannot_be_counted_off(draft):
    parts = draft(fps=30)
    del parts.records[2]
    shift(parts, [2], -0.025)
    assert_refused(parts, [3], "ms from the nearest frame")


@VERSIONS
@pytest.mark.parametrize("spare", [0, 1])
def test_a_video_that_jitters(draft, version, spare):
    parts, random = draft(version, fps=30), np.random.default_rng(0)
    for video in parts.videos.values():
        video["frames"] = np.concatenate([video["frames"], parts.show([200] * spare)])
        video["times_s"] = np.arange(len(video["frames"])) / 30
        video["times_s"][1:] += random.choice([-0.012, 0, 0.012], len(video["frames"]) - 1)
    assert assert_own_frames(parts) == []


@VERSIONS
@pytest.mark.parametrize("kept", [np.r_[0:4, 7:12], np.r_[3:12], np.r_[1:12:2]])
@pytest.mark.parametrize("clock", ["timestamp", "frame_index"])
def test_rows_that_were_removed_leave_the_others_their_frames(draft, version, kept, clock):
    parts = draft(version, together=1)
    keep_rows(parts, 1, kept)
    parts.records[1]["length"] = len(kept)
    table = list(parts.tables.values())[1]
    if clock == "timestamp":
        table["frame_index"] = np.arange(len(kept))
    else:
        table["timestamp"] = table["timestamp"] + np.float32(1.7e9)  # All the same, in float32.
    warnings = assert_own_frames(parts, 30 + len(kept))
    jumps, halved = clock == "frame_index" and 0 in kept, clock == "timestamp" and 2 * len(kept) == 12
    assert [("frame_index jumps" if jumps else "as 5 Hz") in each for each in warnings] == [True] * (jumps or halved)


def test_an_end_that_was_worked_out_from_the_remaining_rows(draft):
    parts = draft()
    keep_rows(parts, 0, np.r_[0:14, 17:42])
    parts.records[1]["length"] = 9
    shift(parts, [1], -0.3, ["to"])
    assert "frame_index jumps" in assert_own_frames(parts, 39)[0]


@VERSIONS
@pytest.mark.parametrize("origin_s", [0, 1.7e9])
def test_a_camera_that_is_faster_than_the_rows(draft, version, origin_s):
    parts = draft(version, together=1)
    refilm(parts, 1, np.stack([np.arange(10, 22), [200] * 12, [200] * 12], 1).ravel(), fps=30)
    list(parts.tables.values())[1]["timestamp"] = origin_s + np.arange(12) / 10
    assert assert_own_frames(parts) == []


def test_a_camera_that_is_slower_than_the_rows(draft):
    parts = draft("v2.1", lengths=[12], fps=30)
    refilm(parts, 0, range(4), fps=10)
    with open_source(parts.write()) as source:
        assert source.read_all(parts.camera)[:, 0, 0, 0].tolist() == [0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 3]


@VERSIONS
def test_a_dropped_frame_is_not_made_up_for_by_a_spare_one(draft, version):
    parts = draft(version, lengths=[12])
    (video,) = parts.videos.values()
    video.update(frames=parts.show(np.r_[0:5, 6:13]), times_s=np.r_[0:5, 6:13] / 10)
    assert_refused(parts, [0], "a frame is missing, at step 5")


def test_frames_after_the_last_episode_are_reported(draft):
    parts = draft()
    refilm(parts, 0, range(50))
    parts.records[0][f"videos/{parts.camera}/to_timestamp"] = 1.0
    (warning,) = assert_own_frames(parts)
    assert "last 8 frames" in warning and "after episode 3" in warning


@VERSIONS
@pytest.mark.parametrize("sign", ["frame_index", "timestamp"])
def test_two_takes_in_one_table_do_not_merge(draft, version, sign):
    parts = draft(version, together=1)
    table = list(parts.tables.values())[1]
    table[sign] = np.tile(table[sign][:6], 2)
    assert_refused(parts, [1], f"not one take.*{sign} goes from .* to 0 at its row 6")


def test_two_episodes_in_a_table_for_one(draft):
    parts = draft("v2.1")
    list(parts.tables.values())[1]["episode_index"][6:] = 7
    assert_refused(parts, [1], "episode_index goes from 1 to 7")


def test_a_number_that_comes_again_in_a_shared_table(draft):
    parts = draft()
    keep_rows(parts, 0, np.r_[0:42, 10:15])
    assert_refused(parts, [1], "from row 42")
