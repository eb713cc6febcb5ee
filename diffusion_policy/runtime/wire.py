"""The messages of the openpi protocol: msgpack maps, in which a NumPy array is a map of its bytes, type and shape."""

import math
import re
from typing import Any

import numpy as np

from diffusion_policy.errors import MessageError, SettingsError, require

PROTOCOL_VERSION = 2
"""The version of our additions to openpi's protocol: the metadata, and the keys below."""
SEED, FULL, BATCH, MEMORY, COMMITTED, RAW = "_seed", "_full", "_batch", "_memory", "_committed", "_raw"
TRIAL = "_trial"
"""The key of a message that asks for no plan, and carries a part of a trial to record."""
KEY_VARIABLE = "DIFFUSION_POLICY_API_KEY"
ENVELOPE_BYTES = 4096
"""The bytes of a request that are reserved for everything but the arrays' own data."""
MOST_ENTRIES = 65_536
"""The maximum length of a list or a map in a message, since an unpacked item takes many times its packed bytes."""
_NUMBERS = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")


def pack(message: dict[str, Any]) -> bytes:
    return require("msgpack", "serve").packb(message, default=_from_numpy)


def unpack(data: bytes | str) -> dict[str, Any]:
    """Decode a message. Arrays stay packed until `as_numbers` reads them, so an unused bad array causes no error."""
    if isinstance(data, str):
        raise MessageError("The message is text. Send a binary frame with a msgpack map.")
    msgpack, containers = require("msgpack", "serve"), 0

    def counted(container: Any) -> Any:
        nonlocal containers
        containers += 1 + len(container) // 16
        if containers > MOST_ENTRIES:
            raise ValueError("it has too many entries; send arrays, not lists")
        return container

    try:
        limits = {"max_array_len": MOST_ENTRIES, "max_map_len": MOST_ENTRIES}
        message = msgpack.unpackb(data, list_hook=counted, object_hook=counted, **limits)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        cause = str(error)[:200] or type(error).__name__
        raise MessageError(f"The message is not valid msgpack ({cause}). Send one packed map.") from error
    if not isinstance(message, dict):
        raise MessageError(f"The message is a {type(message).__name__}. Send a map from names to arrays.")
    return message


def as_numbers(name: str, value: Any) -> Any:
    """Decode a packed NumPy array or scalar. A value that is not a map is returned as it is."""
    if not isinstance(value, dict):
        return value
    if b"__npgeneric__" in value:
        return value.get(b"data")
    dtype, shape, data = (value.get(key) for key in (b"dtype", b"shape", b"data"))
    if b"__ndarray__" not in value or not isinstance(data, bytes) or not isinstance(shape, list):
        raise MessageError(f"{name!r} is a map, but not a packed array. Send a NumPy array.")
    if not isinstance(dtype, str) or not _NUMBERS.fullmatch(dtype):
        raise MessageError(f"{name!r} has dtype {str(dtype)[:40]!r}. Send an array of numbers.")
    sides = len(shape) <= 8 and all(type(side) is int and 0 <= side < 2**31 for side in shape)
    if sides and 0 in shape:
        raise MessageError(f"{name!r} is empty, with shape {tuple(shape)}. Check the sensor that it comes from.")
    if not sides or not data or math.prod(shape) * np.dtype(dtype).itemsize != len(data):
        raise MessageError(f"{name!r} has {len(data)} bytes, which do not make its shape. Send the whole array.")
    return np.frombuffer(data, dtype).reshape(shape)


def as_text(name: str, value: Any) -> Any:
    """Decode an instruction that was sent as a string, in a list, or as a NumPy scalar."""
    if not isinstance(value, dict) or b"__npgeneric__" in value:
        return as_numbers(name, value)
    raise MessageError(f"{name!r} is a map or an array. Send the instruction as a string.")


def _from_numpy(value: object) -> Any:
    if isinstance(value, np.ndarray):
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def checked_key(key: str | None) -> str | None:
    if key is not None and not re.fullmatch(r"[!-~]{1,512}", key):
        raise SettingsError("The API key is empty, too long, or has spaces or other than ASCII. Choose another.")
    return key
