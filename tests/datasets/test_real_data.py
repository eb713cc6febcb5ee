"""Files that other people recorded and wrote."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from diffusion_policy.datasets.download import digest
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.source import Column
from diffusion_policy.datasets.tutorial import PushTImageDataset
from diffusion_policy.datasets.windows import create_sample_indices
from diffusion_policy.datasets.writer import write_episodes


@pytest.mark.filterwarnings("error")
def test_the_human_demonstrations(human_zarr, caplog):
    with open_source(human_zarr) as source:
        assert (len(source.episode_ends), source.steps) == (206, 25_650)
        assert len(create_sample_indices(source.episode_ends, 16, 1, 7)) == 24_208
        assert source.columns["img"] == Column("image", (96, 96, 3))
        assert source.columns["keypoint"] == Column("other", (9, 2))
        expected = "f725260aa9c2b1622f2da198c87038400811f470e4ded4ff40351a4719b844c2"
        assert digest(source, ("action", "state", "img")) == expected
    assert not caplog.records


def test_the_tutorial_dataset_ends_on_the_last_stored_rows(human_zarr):
    dataset = PushTImageDataset(human_zarr, pred_horizon=16, obs_horizon=2, action_horizon=8)
    with zarr.storage.ZipStore(human_zarr) as store:
        frames = zarr.open_group(store, mode="r")["data/img"][-9:-7]
    assert len(dataset) == 24_208
    assert_array_equal(dataset[-1]["image"], np.moveaxis(frames, -1, 1) / 255, strict=True)


def test_drawn_frames_take_under_160_bytes_each(human_zarr, tmp_path):
    with open_source(human_zarr) as source:
        write_episodes(tmp_path / "a.zip", [{"img": source.read("img", 0, 1200)}], {})
    assert (tmp_path / "a.zip").stat().st_size < 1200 * 160


def test_a_point_cloud_dataset(test_data):
    path = test_data / "samples/dp3/egg.zarr"
    with open_source(path) as source:
        assert len(source.episode_ends) == 3
        vector = Column("vector", (7,))
        assert source.columns == {"action": vector, "state": vector, "point_cloud": Column("points", (1024, 6))}
        for key in source.columns:
            assert_array_equal(source.read_all(key), zarr.open_array(path / "data" / key, mode="r")[:], strict=True)
