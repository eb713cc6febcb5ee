import json
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.source import Column
from diffusion_policy.errors import DataError

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
CAMERA = "observation.image"
VERSIONS = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def assert_same_frames(read, written):
    """Allows for compression, but not for a neighbouring frame or for swapped channels."""
    assert (read.dtype, read.shape) == (np.uint8, written.shape)
    assert_allclose(read.mean((1, 2)), written.mean((1, 2)), atol=3.5)


def assert_refused(root, cause):
    with pytest.raises(DataError, match=cause), open_source(root) as source:
        for key in source.columns:
            source.read_all(key)


def edit_info(root, **changes):
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= changes.pop("features", {})
    (root / "meta/info.json").write_text(json.dumps(info | changes))


def edit_table(file, key, values):
    table = pq.read_table(file).drop_columns(key)
    pq.write_table(table if values is None else table.append_column(key, pa.array(values)), file)


def decode(file):
    with av.open(str(file)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


def last(root, suffix):
    return max(root.glob(f"[dv]*/**/*.{suffix}"))


@pytest.mark.parametrize(
    ("version", "camera"),
    [("v2.0", "libx264"), ("v2.1", "JPEG"), ("v3.0", "libx264"), ("v3.0", "libsvtav1"), ("v3.0", "PNG")],
)
def test_every_layout_reads_back_in_any_order(lerobot_folder, version, camera):
    root, columns = lerobot_folder(version, camera)
    with open_source(root) as source:
        assert (source.episode_ends.tolist(), source.fps, source.warnings) == ([13, 30, 36], 10, [])
        assert (source.action_keys, source.bookkeeping) == (("action",), {"episode_index", "next.done"})
        assert source.columns["observation.state"] == Column("vector", (3,), ("x", "y", "grip"))
        assert source.columns[CAMERA] == Column("image", (64, 80, 3))
        for key in columns.keys() - {CAMERA}:
            assert_array_equal(source.read_stored(key, 0, 36), columns[key], strict=True)
            assert_array_equal(source.read(key, 9, 33), columns[key][9:33].astype(np.float32).reshape(24, -1))
        frames = source.read_all(CAMERA)
        assert_same_frames(frames, columns[CAMERA])
        assert camera != "PNG" or np.array_equal(frames, columns[CAMERA])
        if videos := sorted(root.rglob("*.mp4")):
            assert_array_equal(frames, np.concatenate([decode(video) for video in videos]))
        rows = [*range(35, -1, -1), 0, 0, 20, 22, 35]
        for row in rows:
            assert_array_equal(source.read(CAMERA, row, row + 1)[0], frames[row])
        with ThreadPoolExecutor(3) as pool:
            assert_array_equal(
                np.concatenate(list(pool.map(lambda r: source.read(CAMERA, r, r + 1), rows))), frames[rows]
            )


@VERSIONS
def test_blocks_decode_each_frame_once_and_opening_decodes_none(lerobot_folder, monkeypatch, version):
    root, _ = lerobot_folder(version)
    decoded, real_open = [], av.open

    class Counting:
        def __init__(self, *arguments, **options):
            self.container = real_open(*arguments, **options)

        def __getattr__(self, name):
            return getattr(self.container, name)

        def decode(self, stream):
            return (decoded.append(frame.pts) or frame for frame in self.container.decode(stream))

    monkeypatch.setattr(av, "open", Counting)
    monkeypatch.setattr("diffusion_policy.datasets.source.BLOCK_BYTES", 5 * 64 * 80 * 3)
    with open_source(root) as source:
        assert len(list(source.blocks(CAMERA))) == 8 and not decoded
        source.read_all(CAMERA)
    assert len(decoded) == 36


def test_split_actions_text_and_matrices(lerobot_folder):
    parts = {"action.gripper": np.arange(36.0), "action.arm": np.ones((36, 2)), "action": None}
    cloud = np.arange(36 * 8).reshape(36, 4, 2)
    others = {"task": np.array(["push"] * 36), "raw": np.array([b"\1"] * 36), "observation.cloud": cloud}
    with open_source(lerobot_folder(camera="PNG", extra=parts | others)[0]) as source:
        assert source.action_keys == ("action.gripper", "action.arm")
        assert source.columns["action.gripper"] == Column("vector", (1,))
        assert [source.columns[key].kind for key in others] == ["text", "other", "other"]
        assert [source.holds_numbers(key) for key in others] == [False, False, True]
        assert_array_equal(source.read_all("observation.cloud"), cloud, strict=True)
        with pytest.raises(DataError, match="never decoded"):
            source.read_all("raw")
        assert source.read_all("task").tolist() == ["push"] * 36


@VERSIONS
@pytest.mark.parametrize("suffix", ["mp4", "parquet"])
@pytest.mark.parametrize("pointer", [False, True])
def test_a_partial_download_keeps_the_whole_episodes(lerobot_folder, caplog, version, suffix, pointer):
    root, columns = lerobot_folder(version)
    lost = min(root.glob(f"[dv]*/**/*.{suffix}"))
    lost.write_text("version https://git-lfs.github.com/spec/v1\n") if pointer else lost.unlink()
    kept = slice(30 if version == "v3.0" else 13, None)
    with open_source(root) as source:
        assert source.warnings == caplog.messages and str(lost) in source.warnings[0] and len(source.warnings) == 1
        assert_array_equal(source.read_stored("action", 0, source.steps), columns["action"][kept])
        assert_same_frames(source.read_all(CAMERA), columns[CAMERA][kept])


def test_false_declarations_are_warnings(lerobot_folder):
    root, _ = lerobot_folder("v2.1")
    edit_info(root, total_frames=99, features={"wrist": {"dtype": "video"}, "effort": {"dtype": "float32"}})
    (root / "meta/episodes.jsonl").unlink()
    with open_source(root) as source:
        assert source.steps == 36 and not source.columns.keys() & {"wrist", "effort"}
        for cause, warning in zip(["episodes.jsonl", "'wrist'", "is 99", "'effort'"], source.warnings, strict=True):
            assert cause in warning


@pytest.mark.parametrize("labelled", [True, False])
def test_rows_are_found_by_their_labels_or_else_by_the_offsets(lerobot_folder, labelled):
    root, columns = lerobot_folder(camera="PNG", extra={} if labelled else {"episode_index": None})
    if labelled:
        edit_table(root / "meta/episodes/chunk-000/file-000.parquet", "dataset_from_index", [0, 0, 0])
    with open_source(root) as source:
        assert_array_equal(source.read_stored("action", 0, 36), columns["action"])


def test_a_video_encoded_at_another_rate(lerobot_folder, write_video):
    root, columns = lerobot_folder("v2.1")
    write_video(last(root, "mp4"), columns[CAMERA][30:], fps=30)
    with open_source(root) as source:
        assert_same_frames(source.read_all(CAMERA), columns[CAMERA])


def test_whole_numbers_in_the_first_table_do_not_round_the_rest(lerobot_folder):
    root, columns = lerobot_folder("v2.1", "PNG")
    edit_table(root / "data/0/000000.parquet", "action", [[1, 2]] * 13)
    with open_source(root) as source:
        assert_array_equal(source.read_stored("action", 0, 36)[13:], columns["action"][13:])


@VERSIONS
@pytest.mark.parametrize("suffix", ["mp4", "parquet"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_truncated_file_is_named(lerobot_folder, version, suffix, kept):
    root, _ = lerobot_folder(version)
    file = last(root, suffix)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    assert_refused(root, f"{file.name}.* corrupt")


def test_a_video_damaged_behind_a_sound_header(lerobot_folder):
    root, _ = lerobot_folder()
    content = bytearray(last(root, "mp4").read_bytes())
    first, end = content.index(b"mdat") + 4, content.rindex(b"moov") - 4
    content[first:end] = b"\xff" * (end - first)
    last(root, "mp4").write_bytes(content)
    assert_refused(root, "file-001.mp4")


@pytest.mark.parametrize(("frames", "cause"), [(np.s_[:3], "ends before"), (np.s_[:6, :32], "has shape")])
def test_a_video_that_does_not_fit_is_found_before_any_decoding(lerobot_folder, write_video, frames, cause):
    root, columns = lerobot_folder()
    write_video(last(root, "mp4"), columns[CAMERA][frames])
    with open_source(root) as source:
        with pytest.raises(DataError, match=cause):
            source.blocks(CAMERA)
        with pytest.raises(DataError, match=cause):
            source.read(CAMERA, 30, 36)


def test_a_playlist_named_as_a_video_is_not_followed(lerobot_folder):
    root, _ = lerobot_folder()
    file = last(root, "mp4")
    file.rename(file.with_name("other.mp4"))
    file.write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert_refused(root, "file-001.mp4 is truncated or corrupt")


@pytest.mark.parametrize(
    ("key", "values", "cause"),
    [
        ("action", [[1.0, 2.0]] * 5 + [[1.0]], "unequal sizes"),
        ("action", [[1.0, 2.0]] * 5 + [None], "missing"),
        ("action", [[1.0, 2.0, 3.0]] * 6, r"shape \(3,\)"),
        ("action", [[1.0, None]] * 6, "NaN or infinity in episode 2"),
        (CAMERA, [{"bytes": b"junk"}] * 6, "file-001.parquet is corrupt"),
        (CAMERA, [{"bytes": None, "path": "a.png"}] * 6, "not in the table"),
    ],
)
def test_bad_cells(lerobot_folder, key, values, cause):
    root, _ = lerobot_folder(camera="PNG")
    edit_table(last(root, "parquet"), key, values)
    assert_refused(root, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data_path": "../lerobot/data/{episode_chunk}/{episode_index:06d}.parquet"}, "inside the dataset"),
        ({"data_path": "/data.parquet"}, "inside the dataset"),
        ({"data_path": "{episode_index.__class__}"}, "no fields but"),
        ({"data_path": "{episode_index:999999999d}"}, "no fields but"),
        ({"features": {"../..": {"dtype": "video"}}}, "inside the dataset"),
        ({"features": {"action": {"shape": [10**12]}}}, "info.json claims shape"),
        ({"features": {"action": 3}}, "info.json is damaged"),
        ({"codebase_version": "v4.0"}, "LeRobot v4.0"),
        ({"fps": 0}, "fps"),
        ({"chunks_size": 0}, "chunks_size"),
    ],
)
def test_bad_descriptions(lerobot_folder, changes, cause):
    root, _ = lerobot_folder("v2.1", "PNG")
    edit_info(root, **changes)
    assert_refused(root, cause)


@pytest.mark.parametrize("line", ["{", "[]", '{"episode_index": 0, "length": 1000000000000}'])
def test_a_bad_list_of_episodes(lerobot_folder, line):
    root, _ = lerobot_folder("v2.1", "PNG")
    (root / "meta/episodes.jsonl").write_text(line)
    assert_refused(root, "episodes.jsonl is damaged")


def test_a_simulated_humanoid_in_version_2(test_data):
    root = test_data / "samples/lerobot_v20_gr00t_sim"
    tables = [pq.read_table(file) for file in sorted(root.glob("data/*/*.parquet"))]
    with open_source(root) as source:
        assert source.episode_ends.tolist() == np.cumsum([len(table) for table in tables]).tolist()
        assert_array_equal(
            source.read_stored("action", 0, source.steps), pa.concat_tables(tables)["action"].to_pylist()
        )
        observed = source.columns.keys() - source.bookkeeping - {"action"}
        assert observed == {"observation.state", "observation.images.ego_view"}
        assert "'observation.images.egoview', which has no video" in source.warnings[0]
        frames = decode(max(root.glob("videos/*/*/*.mp4")))
        assert_array_equal(source.read("observation.images.ego_view", source.steps - 50, source.steps), frames[-50:])


def test_a_real_arm_in_version_3(test_data):
    root = test_data / "samples/lerobot_v30_rebot_arm"
    table = pq.read_table(root / "data/chunk-000/file-000.parquet")
    with open_source(root) as source:
        assert (source.episode_ends.tolist(), source.fps, source.warnings) == ([len(table)], 30, [])
        assert source.columns["action"].names[-1] == "gripper.pos"
        for key in table.column_names:
            assert_array_equal(source.read_stored(key, 0, len(table)), table[key].to_pylist())
