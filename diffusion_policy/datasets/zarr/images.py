"""Chunks that are compressed as pictures, as in UMI's datasets and our trials.

The package's own zarr codecs are not registered: that would also let a header choose any of their many decoders.
"""

from typing import Any

import numpy as np
from numcodecs.abc import Codec

from diffusion_policy.datasets.pictures import decode_picture
from diffusion_policy.extras import require

DECODERS = {"imagecodecs_jpegxl": "jpegxl_decode", "imagecodecs_jpeg2k": "jpeg2k_decode", "imagecodecs_jpeg": None}
"""The function of imagecodecs for each codec. JPEG needs none."""


class PictureCodec(Codec):
    """Decodes only. The header's other settings concern encoding, and are not obeyed."""

    codec_id = "picture"

    def __init__(self, name: str, chunk_bytes: int) -> None:
        self._decode = (function := DECODERS[name]) and getattr(require("imagecodecs", "umi"), function)
        self._chunk_bytes = chunk_bytes

    def encode(self, buf: Any) -> bytes:
        raise TypeError("Datasets are opened read-only.")

    def decode(self, buf: Any, out: Any = None) -> np.ndarray:
        if not self._decode:
            return decode_picture(bytes(buf), "the zarr")
        # Given a buffer, the decoder refuses a picture that claims to be larger than its chunk.
        return np.ascontiguousarray(self._decode(bytes(buf), out=bytearray(self._chunk_bytes)))
