"""What is there is read, and what is not is reported with its cause."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.errors import DataError


def warnings_on_reading(parts, root, rows=range(42)):
    with open_source(root) as source:
        assert_array_equal(source.read_all("action")[:, 0], rows)
        assert_array_equal(source.read_all(parts.camera)[:, 0, 0, 0], rows)
        return source.warnings


@pytest.mark.parametrize("stale", [0, 5])
def test_a_stale_table_index(draft, stale):
    parts = draft(together=2)
    for record in parts.records[2:]:
        record["data/file_index"] = stale
    (warning,) = warnings_on_reading(parts, parts.write())
    assert "[2, 3] are not in the tables that their records name" in warning and "file-001.parquet" in warning


def test_a_table_that_a_sync_program_renamed(draft):
    parts = draft("v2.1")
    parts.tables["data/chunk-000/episode_000001 (copy).parquet"] = parts.tables.pop(list(parts.tables)[1])
    (warning,) = warnings_on_reading(parts, parts.write())
    assert "[1]" in warning and "(copy)" in warning


def test_rows_that_are_nowhere_are_not_blamed_on_a_missing_file(draft):
    parts = draft()
    parts.tables = {name: {key: each[:22] for key, each in table.items()} for name, table in parts.tables.items()}
    (warning,) = warnings_on_reading(parts, parts.write(), range(22))
    assert "[2, 3] of 4 are left out: their rows are not found" in warning


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_rows_that_no_record_lists(draft, version):
    parts = draft(version)
    del parts.records[1]
    (warning,) = warnings_on_reading(parts, parts.write(), np.r_[0:10, 22:42])
    assert "episodes [1]" in warning and "no record lists them" in warning


def test_an_unfinished_table_that_no_record_names(draft):
    parts = draft()
    (parts.write() / "data/chunk-000/file-001.parquet").write_bytes(b"PAR1")
    (warning,) = warnings_on_reading(parts, parts.root)
    assert "file-001.parquet is truncated" in warning


@pytest.mark.parametrize("blank", [None, float("nan")])
def test_each_loss_has_its_own_cause(draft, blank):
    parts = draft(together=1)
    parts.records[0] |= {key: blank for key in parts.records[0] if key.startswith("videos/")}
    del parts.videos[list(parts.videos)[1]], parts.tables[list(parts.tables)[2]]
    warnings = warnings_on_reading(parts, parts.write(), range(31, 42))
    causes = ["their records name no video", "their videos are missing", "their tables are missing"]
    for index, (cause, warning) in enumerate(zip(causes, warnings, strict=True)):
        assert f"[{index}] of 4 are left out: {cause}" in warning


@pytest.mark.parametrize("dropped", ["dataset_from_index", "length", "data/", "to_timestamp", "_timestamp", "videos/"])
def test_records_without_some_columns(draft, dropped):
    parts = draft()
    parts.records = [{key: value for key, value in each.items() if dropped not in key} for each in parts.records]
    assert warnings_on_reading(parts, parts.write()) == []


def test_frames_that_no_record_places_are_not_guessed(draft):
    parts = draft(together=2)
    parts.records = [{key: value for key, value in each.items() if "videos/" not in key} for each in parts.records]
    with open_source(parts.write()) as source, pytest.raises(DataError, match="Episode 0 has no from_timestamp"):
        source.read_all(parts.camera)


@pytest.mark.parametrize("listing", ["meta/episodes.jsonl", "meta/episodes.parquet", "meta/episodes/all.parquet", None])
def test_a_list_of_episodes_in_another_place_or_in_none(draft, listing):
    parts = draft()
    assert len(warnings_on_reading(parts, parts.write(listing))) == (listing is None)


def test_the_older_layout_under_the_newer_version(draft):
    parts = draft("v2.1")
    parts.info["codebase_version"] = "v3.0"
    assert warnings_on_reading(parts, parts.write("meta/episodes/chunk-000/file-000.parquet")) == []


def test_videos_in_folders_of_another_order_and_no_template(draft):
    parts = draft()
    parts.info["video_path"] = None
    parts.videos = {f"videos/chunk-000/{parts.camera}/file-000.mp4": video for video in parts.videos.values()}
    assert warnings_on_reading(parts, parts.write()) == []


def test_a_corrupt_first_video_spares_the_other_episodes(draft):
    parts = draft("v2.1")
    (parts.write() / next(iter(parts.videos))).write_bytes(b"")
    with open_source(parts.root) as source:
        assert source.read(parts.camera, 10, 12)[:, 0, 0, 0].tolist() == [10, 11]
        with pytest.raises(DataError, match=r"000000\.mp4 is truncated or corrupt.*--skip-episodes 0\."):
            source.read_all(parts.camera)


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("v20_gr00t_sim", ["'observation.images.egoview', which has no video files"]),
        ("v21_cr5_wrist", ["[14] of 52 are left out: their videos are missing"]),
        ("v21_g1_head", []),
        ("v30_rebot_arm", []),
    ],
)
def test_real_datasets_raise_no_false_warning(test_data, name, causes):
    with open_source(test_data / f"samples/lerobot_{name}") as source:
        for key in source.columns:
            source.blocks(key)
        assert len(source.warnings) == len(causes), source.warnings
        assert all(cause in warning for cause, warning in zip(causes, source.warnings, strict=True))
