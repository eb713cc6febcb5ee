"""What a source says of itself besides its rows, and the codecs and packages that only some datasets need."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.layout import chosen_layout, describe_layout
from diffusion_policy.errors import DataError, UserError


@pytest.mark.parametrize(
    ("keys", "actions", "bookkeeping"),
    [
        ("action state timestamp reward done n_contacts finger_index", "action", "timestamp reward done n_contacts"),
        ("action actions state", "action actions", ""),
        ("action action.arm obs/last_action reaction", "action", "action.arm obs/last_action"),
        ("action/arm action/hand camera_timestamp", "action/arm action/hand", "camera_timestamp"),
        ("robot0_eef_pos robot0_demo_end_pose", "", "robot0_demo_end_pose"),
        ("action intervention complementary_info.x object", "action", "intervention complementary_info.x"),
        ("action is_episode_successful obs/datagen_info/x", "action", "is_episode_successful obs/datagen_info/x"),
    ],
)
def test_names_decide_the_roles(save, keys, actions, bookkeeping):
    with open_source(save({key: np.ones(12) for key in keys.split()})) as source:
        assert (source.action_keys, source.bookkeeping) == (tuple(actions.split()), set(bookkeeping.split()))
        assert (source.fps, source.validation_episodes, source.warnings) == (None, None, [])


def test_privileged_state_is_observed_only_without_cameras_or_by_name(save, columns):
    # An earlier copy declares its bookkeeping, without the label.
    path = save(columns | {"obs/object": np.ones((12, 3)), "intervention": np.ones(12)}, attributes={"bookkeeping": []})
    with open_source(path) as source:
        layout = chosen_layout(source, (), (), images=True)
        assert list(layout.observations) == ["img", "state"]
        assert "privileged state: intervention, obs/object" in describe_layout(source, layout)
        assert list(chosen_layout(source, (), (), images=False).observations) == ["obs/object", "state"]
        assert "obs/object" in chosen_layout(source, ["img", "obs/object"], (), images=True).observations


@pytest.mark.parametrize(
    "attributes",
    [{"fps": "fast"}, {"names": {"action": ["x"]}}, {"action_keys": ["img"]}, {"validation_episodes": [3]}],
)
def test_an_attribute_that_does_not_fit_is_ignored_with_a_warning(save, columns, attributes):
    with open_source(save(columns, attributes=attributes)) as source:
        assert next(iter(attributes)) in source.warnings[0]
        assert (source.fps, source.action_keys, source.validation_episodes) == (None, ("action",), None)
        assert source.columns["action"].names is None


def compress_as_pictures(path, codec, frames):
    """As UMI does: one frame a chunk, and the encoder's settings in the header."""
    encode = getattr(pytest.importorskip("imagecodecs"), f"{codec}_encode")
    for row, frame in enumerate(frames):
        (path / f"data/img/{row}.0.0.0").write_bytes(encode(frame))
    header = path / "data/img/.zarray"
    compressor = {"id": f"imagecodecs_{codec}", "level": 99, "numthreads": 1, "index": None}
    header.write_text(json.dumps(json.loads(header.read_text()) | {"compressor": compressor}))
    return path


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k"])
def test_chunks_compressed_as_pictures(save, columns, codec):
    path = compress_as_pictures(save(columns, rows=1), codec, columns["img"])
    with open_source(path) as source:
        assert_array_equal(source.read_all("img"), columns["img"])
        for shape in [(80, 60, 3), (4, 4, 3)]:
            compress_as_pictures(path, codec, [np.zeros(shape, np.uint8)])
            with pytest.raises(DataError, match="truncated or corrupt"):
                source.read("img", 0, 1)


def test_the_other_image_codecs_stay_unknown(save, columns):
    path = compress_as_pictures(save(columns, rows=1), "png", columns["img"])
    with open_source(path) as source, pytest.raises(DataError, match="unknown codec 'imagecodecs_png'"):
        source.read_all("img")


def test_a_missing_extra_names_its_install_command(save, columns, robomimic_file, lerobot_folder, monkeypatch):
    umi = compress_as_pictures(save(columns, rows=1), "jpegxl", columns["img"])
    paths = {"umi": umi, "hdf5": robomimic_file()[0], "lerobot": lerobot_folder(camera="PNG")[0]}
    for module in ("imagecodecs", "h5py", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    for extra, path in paths.items():
        with pytest.raises(UserError, match=rf'pip install "\.\[{extra}\]"'), open_source(path) as source:
            source.read_all("img")
