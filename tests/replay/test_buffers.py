import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusion_policy.errors import DataError, SettingsError, UserError
from diffusion_policy.replay import ProportionalBuffer, RankBuffer, UniformBuffer

KINDS = [UniformBuffer, ProportionalBuffer, RankBuffer]
BETAS = {UniformBuffer: 1, ProportionalBuffer: 0.4, RankBuffer: 0.5}
DRAWS = 4000


def probabilities(kind, errors):
    """By the definitions, from errors in order of age."""
    if kind is RankBuffer:
        order = sorted(range(len(errors)), key=lambda index: (-abs(errors[index]), -index))
        powers = (1 / (np.argsort(order) + 1)) ** 0.7
    else:
        powers = (np.abs(errors) + 0.01) ** (0.6 if kind is ProportionalBuffer else 0)
    return powers / powers.sum()


def assert_draws(buffer, chances, progress=0.0, first_id=0):
    """With one draw a slice, a count is within 2 of its expectation."""
    sample = buffer.sample(DRAWS, progress)
    np.testing.assert_array_equal(sample.items["id"], sample.ids)
    np.testing.assert_allclose(np.bincount(sample.ids - first_id, minlength=len(chances)), DRAWS * chances, atol=2)
    weights = (len(chances) * chances) ** -np.interp(progress, [0, 1], [BETAS[type(buffer)], 1])
    np.testing.assert_allclose(sample.weights, (weights / weights.max())[sample.ids - first_id], rtol=1e-5)
    assert (sample.ids.dtype, sample.weights.dtype) == (np.int64, np.float32)


some_errors = st.lists(st.sampled_from([0.0, 1.0, -1.0]) | st.floats(-50, 50), min_size=1, max_size=12)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(capacity=st.integers(1, 20), data=st.data())
def test_any_history_gives_the_defined_frequencies_and_weights(kind, capacity, data):
    """Partly filled and wrapped rings, batches larger than the ring, repeated ids, and ids that are overwritten."""
    buffer, known, largest = kind(capacity, seed=0), [], None
    for _ in range(data.draw(st.integers(1, 8))):
        action = data.draw(st.sampled_from(["add", "add with errors", "update"][: 3 if known else 2]))
        errors = data.draw(some_errors)
        if action == "update":
            ids = [data.draw(st.integers(0, len(known) - 1)) for _ in errors]
            buffer.update(ids, errors)
        else:
            ids = np.arange(len(errors)) + len(known)
            np.testing.assert_array_equal(buffer.add({"id": ids}, None if action == "add" else errors), ids)
            errors = [1.0 if largest is None else largest] * len(ids) if action == "add" else errors
            known += errors
        first_id = max(len(known) - capacity, 0)
        for number, error in zip(ids, errors, strict=True):
            if number >= first_id:
                known[number], largest = error, max(largest or 0, abs(error))
        assert len(buffer) == len(known) - first_id
        assert_draws(buffer, probabilities(kind, known[first_id:]), data.draw(st.floats(0, 1)), first_id)


@pytest.mark.parametrize("kind", KINDS)
def test_single_draws_have_the_defined_frequencies(kind):
    buffer, errors = kind(7, seed=0), [0.0, 3.0, -1.0, 0.2, 0.5]
    buffer.add({"id": np.arange(5)}, errors)
    counts = np.bincount([buffer.sample(1).ids[0] for _ in range(DRAWS)])
    np.testing.assert_allclose(counts / DRAWS, probabilities(kind, errors), atol=0.025)


@pytest.mark.parametrize("kind", [ProportionalBuffer, RankBuffer])
def test_an_update_for_an_overwritten_item_is_ignored(kind):
    buffer = kind(3, seed=0)
    drawn = buffer.add({"id": [0, 1, 2]}, [1, 1, 1])
    buffer.add({"id": [3]}, [0.5])
    buffer.update(drawn, [1000, 2, 3])
    buffer.add({"id": [4]})
    assert_draws(buffer, probabilities(kind, [3, 0.5, 3]), first_id=2)


def test_ranks_stay_exact_in_a_large_buffer():
    generator, buffer = np.random.default_rng(0), RankBuffer(20_000, alpha=0, seed=0)
    errors = np.sort(generator.random(20_000))
    buffer.add({"id": np.arange(20_000)}, errors)
    for _ in range(20):
        ids = generator.choice(20_000, 512, replace=False)
        errors[ids] = generator.random(512)
        buffer.update(ids, errors[ids])
    np.testing.assert_array_equal(buffer.sample(20_000).ids, np.argsort(-errors))


def test_a_cap_limits_priorities_and_beta_stops_at_one():
    buffer = ProportionalBuffer(3, cap=1, seed=0)
    buffer.add({"id": np.arange(3)}, [0.1, 5, 500])
    assert_draws(buffer, probabilities(ProportionalBuffer, [0.1, 0.99, 0.99]), progress=1.5)


def test_without_epsilon_an_item_with_no_error_is_never_drawn():
    buffer = ProportionalBuffer(3, epsilon=0, seed=0)
    buffer.add({"id": np.arange(3)}, [0, 2, 0])
    sample = buffer.sample(50)
    assert (sample.ids == 1).all() and (sample.weights == 1).all()


def test_the_first_add_fixes_the_columns_and_samples_are_copies():
    buffer = UniformBuffer(2, seed=0)
    buffer.add({"frame": np.ones((1, 4, 3), np.uint8), "reward": np.ones(1, np.float32)})
    buffer.add({"reward": [1.0], "frame": np.ones((1, 4, 3), np.uint8)})
    buffer.sample(2).items["frame"][:] = 0
    items = buffer.sample(5).items
    np.testing.assert_array_equal(items["frame"], np.ones((5, 4, 3), np.uint8), strict=True)
    np.testing.assert_array_equal(items["reward"], np.ones(5, np.float32), strict=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda buffer: buffer.add({"x": [[1, 2]]}, [np.nan]), "NaN"),
        (lambda buffer: buffer.add({"x": [[1, 2]]}, [1, 2]), r"shape \(1,\)"),
        (lambda buffer: buffer.add({"x": [[1, 2, 3]]}), "do not fit"),
        (lambda buffer: buffer.add({"x": [[1.5, 2]]}), "do not fit"),
        (lambda buffer: buffer.add({"x": [[1000, 2]]}), "do not fit"),
        (lambda buffer: buffer.add({"y": [[1, 2]]}), "first add"),
        (lambda buffer: buffer.add({"x": [[1, 2]], "y": [1, 2]}), "one row an item"),
        (lambda buffer: buffer.add({"x": 1}), "one row an item"),
        (lambda buffer: buffer.add({"x": [[None, 2]]}), "numbers or booleans"),
        (lambda buffer: buffer.add({}), "no named columns"),
        (lambda buffer: buffer.update([0, 1], [1, np.inf]), "infinity"),
        (lambda buffer: buffer.update([0, 1], [[1], [2]]), "shape"),
        (lambda buffer: buffer.update([0, 2], [5, 5]), "no item 2"),
        (lambda buffer: buffer.update([-1], [5]), "no item -1"),
        (lambda buffer: buffer.sample(0), "count"),
        (lambda buffer: buffer.sample(1, np.nan), "progress"),
    ],
)
def test_mistakes_are_named_and_change_nothing(kind, mistake, words):
    buffer = kind(4, seed=0)
    buffer.add({"x": np.zeros((2, 2), np.int8)})
    before = buffer.state()
    with pytest.raises(UserError, match=words):
        mistake(buffer)
    np.testing.assert_equal(buffer.state(), before)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_buffer_cannot_be_sampled(kind):
    buffer = kind(4)
    buffer.update(buffer.add({"x": np.zeros(0)}), [])
    with pytest.raises(DataError, match="empty"):
        buffer.sample(1)


@pytest.mark.parametrize(
    "options",
    [{"capacity": 0}, {"capacity": 1e6}, {"alpha": -1}, {"beta": 2}, {"epsilon": -1}, {"cap": 0}, {"seed": -1}],
)
def test_settings_out_of_range_are_named(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        ProportionalBuffer(**{"capacity": 4} | options)
