"""Push-T: a round pusher moves a T-shaped block onto a goal outline.

Importing the package registers ``pusht_sim/PushT-v0`` and ``pusht_sim/PushTImage-v0`` with Gymnasium. The physics
and drawing libraries load only when an environment is first asked for.
"""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from pusht_sim.geometry import MAX_STEPS

if TYPE_CHECKING:
    from pusht_sim.env import PushTEnv, PushTImageEnv
    from pusht_sim.parallel import PushTPairEnv
    from pusht_sim.vector import PushTVectorEnv

__all__ = ["PushTEnv", "PushTImageEnv", "PushTPairEnv", "PushTVectorEnv"]

_MODULE_OF = {
    "PushTEnv": "pusht_sim.env",
    "PushTImageEnv": "pusht_sim.env",
    "PushTPairEnv": "pusht_sim.parallel",
    "PushTVectorEnv": "pusht_sim.vector",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


for _name, _vector in (("PushT", "PushTVectorEnv"), ("PushTImage", "image_vector_env")):
    # The step limit and legacy placement are the benchmark's protocol.
    gymnasium.register(
        f"pusht_sim/{_name}-v0",
        f"pusht_sim.env:{_name}Env",
        vector_entry_point=f"pusht_sim.vector:{_vector}",
        max_episode_steps=MAX_STEPS,
        kwargs={"legacy": True},
    )
