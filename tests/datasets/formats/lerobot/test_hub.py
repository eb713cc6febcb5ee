"""The Hub's real client, against a stand-in on loopback."""

import pytest

from diffusion_policy import open_data
from diffusion_policy.datasets.formats.lerobot.hub import download_dataset, is_hub_id
from diffusion_policy.errors import DataError


@pytest.fixture
def hub(hub, lerobot_folder, files_in):
    hub.files |= files_in(lerobot_folder(camera="PNG")[0])
    return hub


def test_what_may_be_a_path_is_no_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert is_hub_id("lerobot/pusht") and is_hub_id("Some-one/so100_v2.1")
    paths = ["pusht", "runs/typo", "a/b.zarr", "a/b.ZIP", "a/b.hdf5", "./a", "../a", "~/a", "/a/b", "a/b/c", "a/b/"]
    assert not [path for path in paths if is_hub_id(path)]


def test_an_id_downloads_only_the_dataset_and_says_so(hub, caplog):
    wanted, hub.files["script.py"] = set(hub.files), b"pass"
    with caplog.at_level("INFO"), open_data("someone/push") as source:
        assert source.steps == 36 and "Downloading someone/push" in caplog.text and "Using main" in caplog.text
    assert hub.fetched == wanted


@pytest.mark.parametrize("tags", [["v2.1", "v3.0"], ["v2.0", "v2.1"], []])
def test_the_newest_version_tag_is_read_and_serves_offline(hub, tags):
    hub.revisions = {name: hub.files | {"meta/revision": name.encode()} for name in ["main", *tags]}
    folder = download_dataset("someone/push")
    assert (folder / "meta/revision").read_text() == ["main", *tags][-1]
    hub.go_offline()
    assert download_dataset("someone/push") == folder


def test_a_tag_that_fails_to_answer_is_not_replaced_by_main(hub):
    hub.revisions["v3.0"], hub.failing = hub.files, ["v3.0"]
    with pytest.raises(DataError, match=r"someone/push is not a path here.*connection"):
        download_dataset("someone/push")
    assert not hub.fetched


def test_another_kind_of_dataset_is_not_downloaded(hub):
    del hub.files["meta/info.json"]
    with pytest.raises(DataError, match="not a LeRobot dataset"):
        download_dataset("someone/push")
    assert not hub.fetched


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_dataset_is_not_called_missing(hub, status):
    hub.gated = status
    with pytest.raises(DataError, match=r"it is gated\. Accept its terms"):
        download_dataset("someone/push")


def test_a_missing_dataset(hub):
    with pytest.raises(DataError, match="does not exist there, or is private"):
        download_dataset("someone/else")
