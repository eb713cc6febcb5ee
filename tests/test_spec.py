import pytest

from diffusion_policy import Feature, Spec, UserError

VECTOR = Feature("vector", (2,))


def spec(observed, predicted, executed):
    horizons = {"obs_horizon": observed, "pred_horizon": predicted, "action_horizon": executed}
    return Spec(observations={"x": VECTOR}, action=VECTOR, **horizons)


@pytest.mark.parametrize(
    ("horizons", "rows"),
    [((2, 16, 8), range(1, 9)), ((1, 1, 1), [0]), ((2, 5, 4), [1, 2, 3, 4]), ((3, 18, 16), range(2, 18))],
)
def test_the_executed_rows_start_at_the_latest_observation(horizons, rows):
    assert list(range(horizons[1]))[spec(*horizons).executed] == list(rows)


@pytest.mark.parametrize(
    ("horizons", "message"),
    [
        ((2, 4, 4), "action_horizon is 4.*1 to 3"),
        ((2, 16, 0), "action_horizon is 0.*1 to 15"),
        ((5, 4, 1), "obs_horizon is 5.*1 to 4"),
        ((0, 4, 1), "obs_horizon is 0"),
        ((1, 0, 1), "pred_horizon is 0"),
    ],
)
def test_impossible_horizons_are_refused_with_the_valid_range(horizons, message):
    with pytest.raises(UserError, match=message):
        spec(*horizons)


@pytest.mark.parametrize(("kind", "shape"), [("vector", (0,)), ("vector", (2, 2)), ("image", (3, 8, 8)), ("image", ())])
def test_a_shape_must_suit_its_kind(kind, shape):
    with pytest.raises(UserError, match="cannot have shape"):
        Feature(kind, shape)
