"""Pretrained Push-T policies and demonstrations. `README.md` in this folder says how each was made."""

from pathlib import Path

_FOLDER = Path(__file__).parent

POLICIES = {name: _FOLDER / "policies" / name for name in ("pusht-image", "pusht-state")}
DEMONSTRATIONS = _FOLDER / "pusht-bundled.zarr.zip"
