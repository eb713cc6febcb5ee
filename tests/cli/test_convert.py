import pytest
from numpy.testing import assert_array_equal

from diffusion_policy import open_data


@pytest.fixture
def demos(write_demos):
    return write_demos([{"action": [[0.1, 2], [3, 4]], "state": [1, 2]}], source="mouse", env_kwargs={"legacy": True})


@pytest.mark.parametrize("dest", ["new/copy.zarr", "copy.zip"])
def test_the_copy_keeps_the_values_and_the_labels(command, demos, dest):
    result = command("convert", demos, dest)
    assert result.status == 0 and "1 episodes, 2 steps" in result.out
    with open_data(dest) as copy:
        assert_array_equal(copy.read_stored("action", 0, 2), [[0.1, 2], [3, 4]], strict=True)
        assert (copy.attributes["source"], copy.attributes["env_kwargs"]) == ("mouse", {"legacy": True})


def test_mistakes_change_nothing(command, demos, files_in, tmp_path):
    before = files_in(demos)
    for words, cause in [((demos, demos), "already exists"), (("a.h5", "b"), "not exist"), ((demos, "b.h5"), "a zarr")]:
        result = command("convert", *words)
        assert result.status == 2 and cause in result.err
    assert files_in(demos) == before and not list(tmp_path.iterdir())
