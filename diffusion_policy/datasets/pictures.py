"""Frames that are stored one by one as JPEG, PNG or TIFF files."""

import io

import cv2
import numpy as np
from PIL import Image, TiffImagePlugin

from diffusion_policy.datasets.messages import COPY_AGAIN
from diffusion_policy.datasets.plausible import require_plausible_row
from diffusion_policy.errors import DataError
from diffusion_policy.memory import raise_if_out_of_memory

_LAST_BYTES = {b"\xff\xd8\xff": b"\xff\xd9", b"\x89PN": b"IEND\xaeB`\x82"}
_TIFF_FIRST_BYTES = (b"II*\0", b"MM\0*")
_PNG_BITS, _PNG_COLOUR = 24, 25  # Where a PNG's header has them.


def is_picture(content: bytes) -> bool:
    return content[:3] in _LAST_BYTES or content[:4] in _TIFF_FIRST_BYTES


def decode_picture(content: bytes, label: str) -> np.ndarray:
    """Colour as (H, W, 3) in RGB, and grey or depth as (H, W), with as many bits as are stored."""
    try:
        if content[:4] in _TIFF_FIRST_BYTES:
            return _decode_tiff(content, label)
        with Image.open(io.BytesIO(content), formats=("PNG", "JPEG")) as image:
            require_plausible_row((image.height, image.width, 3), f"A picture of {label}")
            # A decoder would take the padding that follows a cut-off picture for more of it.
            if _LAST_BYTES[content[:3]] not in content:
                raise ValueError("no end marker")
            if image.format == "PNG" and content[_PNG_BITS] == 16 and content[_PNG_COLOUR]:
                image.verify()  # Pillow cuts colour to 8 bits, and OpenCV does not say why it fails.
                deep = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
                if deep is None:
                    raise ValueError("not decoded")
                return deep[..., ::-1]
            return np.asarray(image if image.mode in ("L", "I", "I;16") else image.convert("RGB"))
    except DataError:
        raise
    except (KeyError, OSError, SyntaxError, TypeError, ValueError, cv2.error, Image.DecompressionBombError) as error:
        raise_if_out_of_memory(error, f"decoding a picture of {label}")
        raise DataError(f"A picture of {label} is corrupt, or not PNG, JPEG or TIFF. {COPY_AGAIN}") from error


def _decode_tiff(content: bytes, label: str) -> np.ndarray:
    """Pillow cuts colour to 8 bits, and does not open three floats a pixel, so it reads only the size."""
    file, tags = io.BytesIO(content), TiffImagePlugin.ImageFileDirectory_v2(content[:8].ljust(8))
    file.seek(tags.next)
    tags.load(file)
    size = int(tags[TiffImagePlugin.IMAGELENGTH]), int(tags[TiffImagePlugin.IMAGEWIDTH])
    require_plausible_row((*size, 3), f"A picture of {label}")
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("not decoded")
    return values if values.ndim == 2 else values[..., 2::-1]
