"""In a clone made without Git LFS, any file may be a pointer. It is never called damaged."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.deploy.lerobot_files import read_json
from diffusion_policy.models.checkpoint import read_state_dict

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
REMEDY = r"Git LFS pointer.*git lfs pull"


def read_everything(path):
    with open_source(path) as source:
        for key in source.columns:
            source.read_all(key)


def assert_each_pointer_is_named(root, patterns, read=read_everything):
    for pattern in patterns:
        contents = {file: file.read_bytes() for file in root.glob(pattern) if file.is_file()}
        assert contents, pattern
        for file in contents:
            file.write_text(POINTER)
        with pytest.raises(diffusion_policy.UserError, match=REMEDY) as caught:
            read(root)
        assert "damaged" not in str(caught.value) and "corrupt" not in str(caught.value)
        for file, content in contents.items():
            file.write_bytes(content)


@pytest.mark.parametrize(("version", "listing"), [("v2.1", "meta/episodes.jsonl"), ("v3.0", "meta/episodes/*/*")])
def test_lerobot(lerobot_folder, version, listing):
    root, _ = lerobot_folder(version, camera="PNG")
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "push"}')
    assert_each_pointer_is_named(root, ["meta/info.json", listing, "meta/tasks.jsonl", "data/*/*"])


@pytest.mark.parametrize("options", [{}, {"compressors": None}, {"zarr_format": 3}])
def test_zarr(save, columns, options):
    root, three = save(columns, **options), "zarr_format" in options
    chunks = ["data/img/c/1/**/*", "meta/episode_ends/c/0"] if three else ["data/img/1.*", "meta/episode_ends/0"]
    assert_each_pointer_is_named(root, [*chunks, "data/state/zarr.json" if three else "data/state/.zarray"])


def test_a_zip_of_pointers_and_videos_beside_a_zarr(save, columns, write_video, tmp_path):
    root = save(columns, name="real/replay_buffer.zarr", attributes={"fps": 10}).parent
    for episode, steps in enumerate((5, 4, 3)):
        write_video(root / f"videos/{episode}/0.mp4", np.zeros((steps, 16, 16, 3), np.uint8))

    def read_zipped(root):
        read_everything(shutil.make_archive(tmp_path / "zipped", "zip", root))

    assert_each_pointer_is_named(root, ["videos/1/0.mp4", "replay_buffer.zarr/data/action/0.0"], read_zipped)


@pytest.mark.parametrize("name", ["demos.hdf5", "demos.zarr.zip", "aloha/episode_0.hdf5"])
def test_single_files(tmp_path, name):
    pytest.importorskip("h5py")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(diffusion_policy.UserError, match=REMEDY):
        open_source(tmp_path / Path(name).parts[0])


@pytest.mark.parametrize(("name", "files"), [("run/checkpoint", "config.json model.*"), ("onnx", "*.json *.onnx")])
def test_policies(tmp_path, name, files):
    pytest.importorskip("onnxruntime")
    root = shutil.copytree(Path(__file__).parents[1] / "format-2" / name, tmp_path / "policy")
    assert_each_pointer_is_named(root, files.split(), diffusion_policy.load)


@pytest.mark.parametrize("read", [read_json, lambda file: read_state_dict(file, "")])
def test_imported_files(tmp_path, read):
    (tmp_path / "file").write_text(POINTER)
    with pytest.raises(diffusion_policy.UserError, match=REMEDY):
        read(tmp_path / "file")
