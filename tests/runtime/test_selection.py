import numpy as np
import pytest

from diffusion_policy import UserError
from diffusion_policy.runtime.selection import select

ARRAYS = {
    "a": np.arange(10).reshape(2, 5),
    "b.c": -np.ones((2, 1)),
    "x+y[0]": np.ones((2, 2)),
    "img": np.zeros((2, 4, 4, 3)),
}
SHAPES = {key: value.shape[1:] for key, value in ARRAYS.items()}
A = ARRAYS["a"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", A),
        ("a[0:2]", A[:, 0:2]),
        ("a[ :-1]", A[:, :-1]),
        ("a[3:]", A[:, 3:]),
        ("a[-1]", A[:, 4:]),
        ("a[4] + b.c+a[:1]", np.hstack([A[:, 4:], ARRAYS["b.c"], A[:, :1]])),
        ("x+y[0]", ARRAYS["x+y[0]"]),
        ("img", ARRAYS["img"]),
    ],
)
def test_a_selection_is_numpys_and_survives_being_written_down(text, expected):
    selection = select(text, SHAPES, "It")
    np.testing.assert_array_equal(selection.take(ARRAYS.get), expected)
    assert selection.shape == expected.shape[1:] and select(str(selection), SHAPES, "It") == selection


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("z", r"a \(5,\), b.c"),
        ("a[]", "has no"),
        ("a[0:9]", "range"),
        ("a[2:2]", "empty"),
        ("a[5]", "range"),
        ("img[0]", "vectors"),
        ("img+a", "vectors"),
        ("", "has no"),
    ],
)
def test_a_bad_selection_says_why(text, cause):
    with pytest.raises(UserError, match=cause):
        select(text, SHAPES, "It")
