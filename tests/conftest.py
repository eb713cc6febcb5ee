import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("DIFFUSION_POLICY_TEST_DATA")
    if not folder:
        pytest.skip("needs other people's datasets: set DIFFUSION_POLICY_TEST_DATA to the folder that holds them")
    return Path(folder)


@pytest.fixture(scope="session")
def human_zarr(test_data):
    return test_data / "pusht_cchi_v7_replay.zarr.zip"
