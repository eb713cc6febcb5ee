"""Code that the suites of simulated arms share. This module imports MuJoCo so that it draws without a screen."""

import os
import sys
from ctypes.util import find_library
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from diffusion_policy.errors import UserError, require

EXTRA = "arms"


@cache
def import_mujoco() -> ModuleType:
    """Import MuJoCo with a headless renderer. Call this before importing a simulator, which would choose its own."""
    if sys.platform == "linux" and os.environ.setdefault("MUJOCO_GL", "osmesa") == "osmesa":
        os.environ.setdefault("LP_NUM_THREADS", "0")  # Small frames gain nothing from threads; episodes fill the cores.
        if not find_library("OSMesa"):
            raise UserError(
                "The simulated arms draw with OSMesa, which is not installed. On Debian or Ubuntu, run: "
                "sudo apt-get install libosmesa6"
            )
    return require("mujoco", EXTRA)


def gl_context(width: int, height: int) -> Any:
    mujoco = import_mujoco()
    # `mujoco.GLContext` was chosen when MuJoCo was first imported, which another library may have done earlier.
    backend = import_module("mujoco.osmesa") if os.environ.get("MUJOCO_GL") == "osmesa" else mujoco
    return backend.GLContext(width, height)
