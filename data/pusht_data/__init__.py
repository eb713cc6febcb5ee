"""Pretrained Push-T policies and demonstrations. `README.md` in this folder says how each was made."""

from pathlib import Path

_FOLDER = Path(__file__).parent

_NAMES = ("pusht-image", "pusht-state", "pusht-image-improved", "pusht-state-improved", "pusht-duo")
POLICIES = {name: _FOLDER / "policies" / name for name in _NAMES}
DEMONSTRATIONS = _FOLDER / "pusht-bundled.zarr.zip"
