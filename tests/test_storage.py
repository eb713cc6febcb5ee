import errno

import pytest

from diffusion_policy.errors import OutputError
from diffusion_policy.storage import atomic_file, numbered_folder, require_unused, write_json


def test_a_file_changes_only_once_it_is_whole(tmp_path, files_in):
    path = tmp_path / "file"
    path.write_text("old")
    with atomic_file(path) as partial:
        partial.write_text("new")
        assert path.read_text() == "old"
    assert files_in(tmp_path) == {"file": b"new"}


@pytest.mark.parametrize(
    ("failure", "seen"), [(OSError(errno.ENOSPC, "No space"), OutputError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_write_leaves_the_old_content_and_nothing_else(tmp_path, files_in, failure, seen):
    (tmp_path / "file").write_text("old")
    with pytest.raises(seen), atomic_file(tmp_path / "file") as partial:
        partial.write_text("ne")
        raise failure
    assert files_in(tmp_path) == {"file": b"old"}


def test_nan_is_never_written_as_json(tmp_path):
    with pytest.raises(ValueError, match="JSON"):
        write_json(tmp_path / "file.json", {"score": float("nan")})
    assert not list(tmp_path.iterdir())


def test_only_the_leftovers_of_a_kill_count_as_unused(tmp_path):
    (tmp_path / ".settings.json.partial").touch()
    (tmp_path / ".lock").touch()
    require_unused(tmp_path)
    (tmp_path / ".notes").touch()
    with pytest.raises(OutputError, match="not empty"):
        require_unused(tmp_path)
    with pytest.raises(OutputError, match="as a file"):
        require_unused(tmp_path / ".notes")


def test_numbered_folders_skip_those_that_exist(tmp_path):
    for name in ("eval", "eval-2", "eval-3"):
        assert numbered_folder(tmp_path, "eval") == tmp_path / name
        (tmp_path / name).mkdir()
