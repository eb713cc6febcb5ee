import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusion_policy.datasets.windows import create_sample_indices, sample_sequence, window_rows
from diffusion_policy.errors import SettingsError


def slide_over_padded_lists(lengths, length, before, after):
    windows, first = [], 0
    for steps in lengths:
        rows = list(range(first, first + steps))
        padded = rows[:1] * before + rows + rows[-1:] * after
        windows += [padded[start : start + length] for start in range(len(padded) - length + 1)]
        first += steps
    return windows


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 12), max_size=5), st.integers(1, 9), st.data())
def test_windows_match_sliding_over_padded_lists(lengths, length, data):
    before, after = data.draw(st.integers(0, length - 1)), data.draw(st.integers(0, length - 1))
    ends, expected = np.cumsum(lengths), slide_over_padded_lists(lengths, length, before, after)

    rows = window_rows(ends, length, before, after)
    assert (rows.dtype, rows.shape, rows.tolist()) == (np.int64, (len(expected), length), expected)
    buffer = {"row": np.arange(sum(lengths))}
    indices = create_sample_indices(ends, length, before, after)
    assert [sample_sequence(buffer, length, *index)["row"].tolist() for index in indices] == expected


def test_indices_of_a_worked_example():
    expected = [[0, 2, 1, 3], [0, 3, 0, 3], [1, 3, 0, 2], [3, 4, 1, 2]]
    assert create_sample_indices([3, 4], 3, pad_before=1, pad_after=1).tolist() == expected


def test_a_sample_keeps_its_type_and_is_a_copy():
    frames = np.ones((4, 2, 2), np.uint8)
    sample = sample_sequence({"frames": frames}, 3, 0, 3, 0, 3)["frames"]
    assert (sample.dtype, sample.shape) == (np.uint8, (3, 2, 2))
    assert not np.shares_memory(sample, frames)


@pytest.mark.parametrize("sizes", [(0, 0, 0), (4, -1, 0), (4, 4, 0), (4, 0, 4)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(SettingsError):
        window_rows([10], *sizes)
