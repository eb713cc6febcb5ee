"""What is written is read back."""

import io

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.errors import DataError

PICTURES = [
    ("png", "u1", (3,)),
    ("png", "u1", ()),
    ("png", "u2", ()),
    ("png", "u2", (3,)),
    ("tiff", "u1", (3,)),
    ("tiff", "u2", ()),
    ("tiff", "u2", (3,)),
    ("tiff", "i4", ()),
    ("tiff", "f4", ()),
    ("tiff", "f4", (3,)),
]


def noise(random, dtype, shape):
    if (dtype := np.dtype(dtype)).kind == "f":
        return random.normal(0, 3, shape).astype(dtype)
    return random.integers(0, 2 if dtype.kind == "b" else np.iinfo(dtype).max, shape).astype(dtype)


def cells(pictures, suffix):
    """By Pillow, as LeRobot writes them, but for the deep colour that it cannot write."""

    def content(picture):
        if picture.ndim == 3 and picture.dtype != np.uint8:
            options = [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == "tiff")
            return cv2.imencode(f".{suffix}", picture[..., ::-1], options)[1].tobytes()
        Image.fromarray(picture).save(file := io.BytesIO(), suffix)
        return file.getvalue()

    return np.array([{"bytes": content(each), "path": None} for each in pictures])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("seed", range(len(PICTURES)))
def test_random_episodes_read_back(draft, version, seed):
    random = np.random.default_rng([seed, version == "v3.0"])
    lengths = random.integers(1, 15, random.integers(1, 6)).tolist()
    steps, (suffix, depth, channels) = sum(lengths), PICTURES[seed]
    written = {
        "action": noise(random, "f8", (steps, random.integers(2, 8))),
        "observation.scalar": noise(random, random.choice(["f4", "f8", "i8", "u1", "?"]), steps),
        "observation.points": noise(random, "f8", (steps, *random.integers(2, 6, 2))),
        "observation.map": noise(random, "f8", (steps, *random.integers(4, 9, 2), 3)),
    }
    pictures = noise(random, depth, (steps, *random.integers(4, 9, 2), *channels))
    frames = noise(random, "u1", (steps, *2 * random.integers(8, 14, 2), 3))
    options = {"fps": int(random.choice([5, 10, 30, 50])), "together": int(random.integers(1, 4)), "frames": frames}
    parts = draft(version, lengths, **options, **written, **{"observation.picture": cells(pictures, suffix)})
    with open_source(parts.write()) as source:
        assert source.episode_ends.tolist() == np.cumsum(lengths).tolist()
        for key, values in (written | {"observation.picture": pictures, parts.camera: frames}).items():
            for start, stop in [(0, steps), *np.sort(random.integers(0, steps + 1, (3, 2))).tolist()]:
                assert_array_equal(source.read_stored(key, start, stop), values[start:stop], strict=True)
        assert source.warnings == []


def filmed(draft, frames, codec, layout, version="v3.0", **feature):
    parts = draft(version, lengths=(3, 2), frames=frames)
    parts.info["features"][parts.camera] |= feature
    for video in parts.videos.values():
        video.update(codec=codec, layout=layout)
    return parts


@pytest.mark.parametrize(
    ("version", "info"),
    [
        ("v3.0", {"is_depth_map": True}),
        ("v2.1", {"video.is_depth_map": True, "video.depth_min": 0.2, "video.depth_max": 4, "video.shift": 0.5}),
        ("v3.0", {"is_depth_map": True, "video.use_log": False, "depth_unit": "mm"}),
    ],
)
def test_a_depth_video_gives_distances(draft, version, info):
    depths_m = np.random.default_rng(0).uniform(0.2, 4, (5, 24, 40))
    low, high, shift = info.get("video.depth_min", 0.01), info.get("video.depth_max", 10), info.get("video.shift", 3.5)
    scale = (lambda metres: np.log(metres + shift)) if info.get("video.use_log", True) else (lambda metres: metres)
    levels = np.rint(4095 * (scale(depths_m) - scale(low)) / (scale(high) - scale(low))).astype(np.uint16)
    levels[:, 0], depths_m[:, 0] = 0, 0  # Holes.
    parts = filmed(draft, levels, "libx265", "gray12le", version, info=info)
    with open_source(parts.write()) as source:
        assert (source.columns[parts.camera].kind, source.warnings) == ("depth", [])
        per_metre = 1000 if "depth_unit" in info else 1
        assert_allclose(source.read_all(parts.camera) / per_metre, depths_m, atol=0.0013)  # Half a level.


@pytest.mark.parametrize(
    ("layout", "shape", "flagged"), [("gray16le", (), True), ("gray16le", (), False), ("gbrp16le", (3,), False)]
)
def test_a_video_of_16_bits_keeps_them(draft, layout, shape, flagged):
    levels = noise(np.random.default_rng(0), "u2", (5, 16, 20, *shape))
    parts = filmed(draft, levels, "ffv1", layout, info={"is_depth_map": flagged})
    with open_source(parts.write()) as source:
        assert_array_equal(source.read_stored(parts.camera, 0, 5), levels, strict=True)


def test_depth_that_was_coloured_is_not_taken_for_a_camera(draft):
    parts = filmed(draft, None, "libx264rgb", "rgb24", info={"is_depth_map": True})
    with open_source(parts.write()) as source:
        assert parts.camera not in source.columns and "coding is not known" in source.warnings[0]


def test_deeper_pictures_in_a_later_episode_are_not_cut_to_bytes(draft):
    pictures = [np.full((4, 4), 200, np.uint8), np.full((4, 4), 1000, np.uint16)]
    with open_source(draft(lengths=(1, 1), depth=cells(pictures, "png")).write()) as source:
        assert source.read("depth", 0, 1).max() == 200
        with pytest.raises(DataError, match="pictures of uint16"):
            source.read_all("depth")
