import hashlib
import os
import shutil
import time

import pytest

from diffusion_policy.datasets import identity
from diffusion_policy.datasets.formats.readers import open_source


def change_a_byte_and_keep_the_time(file):
    before, content = file.stat(), bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_content_decides_and_not_place_or_time(save, columns, tmp_path):
    path = save(columns)
    copy = shutil.copytree(path, tmp_path / "copy", copy_function=shutil.copy)
    (copy / ".lock").touch()
    with open_source(path) as source, open_source(copy) as same:
        assert same.signature() == source.signature()
        change_a_byte_and_keep_the_time(copy / "data/img/1.0.0.0")
        assert same.signature() != source.signature()


@pytest.mark.skipif(os.name == "nt", reason="Windows gives no change time, so files are always read")
def test_large_files_are_read_again_only_when_touched(tmp_path, monkeypatch):
    for name, value in {"MIN_CACHED_BYTES": 0, "SETTLED_S": -1, "MAX_CACHED_HASHES": 2}.items():
        monkeypatch.setattr(identity, name, value)
    monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(tmp_path / "cache"))
    reads, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: reads.append(1) or digest(*given))
    (video := tmp_path / "a.mp4").write_bytes(bytes(1000))
    first = identity.signature(video)
    assert identity.signature(video) == first and len(reads) == 1
    for same in (False, True, False):
        time.sleep(0.02)  # A tick of the file system's clock.
        change_a_byte_and_keep_the_time(video)
        assert (identity.signature(video) == first) == same
    assert len(list((tmp_path / "cache/signatures").iterdir())) == 2
