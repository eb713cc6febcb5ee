import math
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusion_policy.errors import UserError
from diffusion_policy.replay import SumTree
from diffusion_policy.replay.sum_tree import compiled

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@st.composite
def histories(draw, values):
    """Any capacity, and batches in which slots repeat and are emptied again."""
    capacity = draw(st.integers(1, 20) | st.sampled_from([63, 64, 65, 513, 1000]))
    batch = st.lists(st.tuples(st.integers(0, capacity - 1), st.just(0.0) | values), min_size=1, max_size=20)
    return capacity, draw(st.lists(batch, min_size=1, max_size=5))


def replayed(capacity, batches):
    tree, plain = SumTree(capacity), np.zeros(capacity)
    for batch in batches:
        tree.update(*zip(*batch, strict=True))
        for slot, value in batch:
            plain[slot] = value
    return tree, plain


@quick
@given(histories(st.integers(1, 9).map(float)))
def test_it_agrees_with_a_plain_array(history):
    tree, plain = replayed(*history)
    np.testing.assert_array_equal(tree.values, plain)
    assert tree.total == plain.sum()
    assert tree.minimum == plain[plain > 0].min(initial=np.inf)
    if tree.total:
        prefixes = np.arange(0, tree.total, 0.5)
        np.testing.assert_array_equal(tree.find(prefixes), plain.cumsum().searchsorted(prefixes, side="right"))


@quick
@given(histories(st.floats(1e-30, 1e30)))
def test_no_prefix_lands_on_an_empty_slot(history):
    tree, plain = replayed(*history)
    if tree.total:
        edges = np.append(plain.cumsum(), [-1, 0, tree.total, 2 * tree.total])
        prefixes = np.concatenate([edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)])
        assert (plain[tree.find(prefixes)] > 0).all()


@quick
@given(histories(st.floats(1e-30, 1e30)))
def test_sums_carry_no_trace_of_earlier_values(history):
    tree, plain = replayed(*history)
    fresh = SumTree(len(plain))
    fresh.update(np.arange(len(plain)), plain)
    assert tree.total == fresh.total == pytest.approx(math.fsum(plain), rel=1e-14, abs=0)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda tree: tree.update([5], [1]), "no slot 5"),
        (lambda tree: tree.update([-1], [1]), "no slot -1"),
        (lambda tree: tree.update([0.5], [1]), "type float64"),
        (lambda tree: tree.update([0], [-1]), "negative"),
        (lambda tree: tree.update([0, 1], [1, np.nan]), "NaN"),
        (lambda tree: tree.update([0, 1], [1]), "shape"),
        (lambda tree: tree.find([np.nan]), "NaN"),
        (lambda tree: tree.find([0]), "nothing can be drawn"),
        (lambda tree: SumTree(0), "capacity"),
    ],
)
def test_mistakes_are_named_and_change_nothing(mistake, words):
    tree = SumTree(5)
    with pytest.raises(UserError, match=words):
        mistake(tree)
    assert not tree.values.any()


def test_code_compiles_where_no_cache_can_be_written(monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    function = compiled(lambda value: value + 1)
    assert function(1) == 2
    assert function.stats.cache_path is None


def test_a_second_process_compiles_nothing_and_imports_no_torch():
    tree = SumTree(3)
    tree.update([1], [1.0])
    script = (
        "import sys; from diffusion_policy.replay import sum_tree; sum_tree.SumTree(3).update([1], [1.0]);"
        "assert 'torch' not in sys.modules; assert sum_tree._set.stats.cache_hits"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
