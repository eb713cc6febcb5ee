"""LeRobot's depth videos, whose 12-bit levels stand for distances."""

from typing import Any

import numpy as np

DEPTH_BITS = 12
_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}  # the first three in metres


def video_settings(feature: dict[str, Any]) -> dict[str, Any]:
    """Releases differ in where they put these, and in whether a name begins with `video.`."""
    parts = [part for part in (feature, feature.get("video_info"), feature.get("info")) if isinstance(part, dict)]
    settings = {name.removeprefix("video."): value for part in parts for name, value in part.items()}
    flags = (part.get(name) for part in parts for name in ("is_depth_map", "video.is_depth_map"))
    return settings | {"is_depth_map": any(flags)}


def depths_of_levels(settings: dict[str, Any]) -> np.ndarray | None:
    """float32 (4096,), in the unit that was recorded: metres unless it says millimetres. None if they make no scale."""
    low, high, shift, logarithmic = (
        default if settings.get(name) is None else settings[name] for name, default in _DEFAULTS.items()
    )
    if not all(isinstance(each, int | float) and abs(each) < 1e9 for each in (low, high, shift)):
        return None
    if high <= low or (logarithmic and low + shift <= 0):
        return None
    count = 2**DEPTH_BITS
    depths_m = np.geomspace(low + shift, high + shift, count) - shift if logarithmic else np.linspace(low, high, count)
    depths_m[0] = 0  # What the sensor did not see was clipped to the lowest level.
    return (depths_m * (1000 if settings.get("depth_unit") == "mm" else 1)).astype(np.float32)
