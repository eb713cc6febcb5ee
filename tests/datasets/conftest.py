import numpy as np
import pytest
import zarr


@pytest.fixture
def columns():
    """Twelve steps, for episodes that end at 5, 9 and 12. The frames are not square, so a swap of axes shows."""
    random = np.random.default_rng(0)
    return {
        "action": random.uniform(0, 512, (12, 2)).astype(np.float32),
        "img": random.integers(0, 256, (12, 8, 6, 3), dtype=np.uint8),
        "state": random.uniform(0, 512, (12, 5)).astype(np.float32),
    }


@pytest.fixture
def save(tmp_path):
    """Writes with the zarr library, not with our writer."""

    def save(columns, ends=(5, 9, 12), name="demos.zarr", zarr_format=2, rows=4, attributes=None, **options):
        path = tmp_path / name
        root = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
        for key, values in columns.items():
            root.create_array(f"data/{key}", data=values, chunks=(rows, *values.shape[1:]), **options)
        if ends is not None:
            root.create_array("meta/episode_ends", data=np.asarray(ends))
        return path

    return save
