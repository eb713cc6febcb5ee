"""Push-T with two pushers."""

from dataclasses import replace
from typing import Any

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.keys import Mapped, match_keys
from diffusion_policy.tasks.pusht import PAIR_ID, PushT
from diffusion_policy.tasks.task import Published, SimulatorName
from pusht_sim import geometry


class PushTPair(PushT):
    name = "Push-T with two pushers"
    agents: tuple[str, ...] = geometry.AGENTS
    places: tuple[str, ...] = ("partner_pos",)

    def __init__(self, kwargs: dict[str, Any], keys: dict[str, str] | None = None) -> None:
        super().__init__(kwargs, keys)
        self.environment = replace(self.environment, id=PAIR_ID)
        self.offered = {"state": (5,), "partner_pos": (2,)}

    def simulator(self, spec: Spec, name: SimulatorName | None) -> Mapped:
        if spec.images:
            raise SettingsError("Two pushers observe the state, not a camera. Use a state policy such as pusht-state.")
        matches = match_keys(spec, self.offered, self.environment.keys)
        return _OwnViews(self._simulator(spec, name, None), matches, len(self.agents))

    def split(self, snapshots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return snapshots, np.ones((len(snapshots), len(self.agents)), bool)

    def published(self, spec: Spec) -> list[Published]:
        return []


class _OwnViews(Mapped):
    def _offered(self, rows: np.ndarray) -> Arrays:
        return geometry.own_views(self.snapshot(rows))
