import numpy as np
import pytest

from diffusion_policy import open_data
from diffusion_policy.datasets.checks.findings import outlier_values

ENDS = np.arange(30, 1201, 30)


@pytest.fixture
def walk():
    return np.sin(np.random.default_rng(0).normal(0, 0.1, (1200, 3)).cumsum(0)).astype(np.float32)


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        ([700], 1000),
        ([0], -15),
        ([5, 6, 900], [1e30, 40, -1e4]),
        (list(range(0, 1200, 30)), -999),  # a sentinel at the start of each episode
        (list(range(300, 400)), 65535),
        (list(range(600)), 1e30),
    ],
)
def test_outliers_are_found_and_nothing_else(walk, rows, values):
    walk[rows, 1] = values
    assert np.argwhere(outlier_values(walk, ENDS)).tolist() == [[row, 1] for row in rows]


def test_a_glitch_in_an_entry_that_never_moves(walk):
    walk[:, 2], walk[77, 2] = 0, 1000
    assert np.argwhere(outlier_values(walk, ENDS)).tolist() == [[77, 2]]


def test_an_episode_in_degrees(walk):
    walk[300:330] = np.degrees(walk[300:330])
    assert np.flatnonzero(outlier_values(walk, ENDS).any(1)).tolist() == list(range(300, 330))


def test_brief_commands_and_long_tails_are_no_outliers(walk):
    random, steps = np.random.default_rng(1), np.arange(1200)
    grip = 255.0 * (steps % 30 == 20)
    rare_grip = (steps % 400 == 20) + random.normal(0, 1e-4, 1200)
    assert not outlier_values(np.c_[walk, grip, rare_grip, random.lognormal(0, 1, 1200)], ENDS).any()


def test_a_rotation_in_its_other_form_is_no_outlier(walk):
    walk = 0.05 * walk + np.float32([0.9, -0.1, 3.1])
    walk[77] += np.float32([-1.8, 2 * np.pi, -2 * np.pi])
    assert not outlier_values(walk, ENDS).any()


def test_real_data_has_none(test_data):
    for path in [*test_data.glob("*.zip"), *test_data.glob("*.hdf5"), *test_data.glob("samples/*")]:
        with open_data(path) as source:
            for key, column in source.columns.items():
                if column.kind == "vector" and key not in source.bookkeeping:
                    assert not outlier_values(source.read_all(key), source.episode_ends).any(), (path, key)
