"""Push-T as a task: how to simulate and draw it."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from diffusion_policy.datasets.layout import Layout
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import SettingsError
from diffusion_policy.policy.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.keys import Mapped, Matches, match_keys
from diffusion_policy.tasks.pusht import pictures
from diffusion_policy.tasks.pusht.layout import IMAGE_SIZE, looks_like_pusht, pusht_data_layout
from diffusion_policy.tasks.pusht.recipe import PushTAdviser
from diffusion_policy.tasks.pusht.simulators import FastSimulator, ReferenceSimulator
from diffusion_policy.tasks.pusht.window import Pilot, with_the_mouse
from diffusion_policy.tasks.simulator import Simulator, SimulatorName
from diffusion_policy.tasks.task import INTERVENTION, Published, Task
from pusht_sim import PushTEnv, drawing, geometry
from pusht_sim.geometry import WORLD_SIZE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULTS = {"legacy": True, "goal_pose": list(geometry.GOAL_POSE), "block_cog": None, "damping": None}

_PUBLISHED_IMAGE = [
    Published("LeRobot diffusion_pusht", 0.955, 0.654, 500, "about 7 h on an RTX 3090"),
    Published("Chi et al. (2023), CNN, best checkpoint", 0.91, None, 50, "3,000 epochs on 90 demonstrations"),
    Published("Chi et al. (2023), CNN, last ten checkpoints", 0.84, None, 50, "the same"),
]
_PUBLISHED_STATE = [
    Published(
        "Chi et al. (2023), CNN on keypoints, best checkpoint", 0.95, None, 50, "4,500 epochs on 90 demonstrations"
    ),
    Published("Chi et al. (2023), CNN on keypoints, last ten checkpoints", 0.91, None, 50, "the same"),
]


class PushT(Task):
    family = id = "pusht"
    name, team_env = "Push-T", "pusht-pair"
    max_steps, most_side_by_side, control_hz = geometry.MAX_STEPS, 4096, float(geometry.CONTROL_HZ)
    action_low, action_high = (0.0, 0.0), (float(WORLD_SIZE), float(WORLD_SIZE))
    corrector, millions_of_steps = "the mouse", True
    practice_reward = "success"
    """Its own reward is paid at every step and stops at success, so it would teach the policy never to finish."""

    def __init__(self, environment: Environment) -> None:
        kwargs = environment.kwargs
        if unknown := sorted(kwargs.keys() - _DEFAULTS.keys()):
            raise SettingsError(f"Push-T has no option {unknown[0]!r}. --env-kwargs takes {', '.join(_DEFAULTS)}.")
        self._options: dict[str, Any] = {**_DEFAULTS, **kwargs}
        try:
            if not isinstance(self._options["legacy"], bool):
                raise ValueError("legacy must be true or false")
            env = PushTEnv(**self._options)
        except (TypeError, ValueError) as error:
            raise SettingsError(f"Push-T cannot use these --env-kwargs: {error}.") from error
        self.environment = Environment(self.id, kwargs, environment.keys)
        x, y, angle = self.goal = tuple(env.goal_pose.tolist())
        on_diagonal = abs(x + y - WORLD_SIZE) < 1e-3 and abs(math.sin(angle - math.pi / 4)) < 1e-3
        self.adviser = PushTAdviser((x, y, angle), env.block_cog, symmetric=on_diagonal and env.block_cog[0] == 0)

    @classmethod
    def recognise(cls, source: EpisodeSource) -> str | None:
        return "pusht" if looks_like_pusht(source) else None

    @classmethod
    def recorded_kwargs(cls, source: EpisodeSource) -> dict[str, Any]:
        return recorded if isinstance(recorded := source.attributes.get("env_kwargs"), dict) else {}

    def layout(self, source: EpisodeSource, *, images: bool) -> Layout:
        return pusht_data_layout(source, images=images)

    def simulator(self, spec: Spec, name: SimulatorName | None) -> Mapped:
        size = spec.observations[spec.images[0]].shape[0] if spec.images else None
        return Mapped(self._simulator(spec, name, size), self._matches(spec))

    def _matches(self, spec: Spec) -> Matches:
        size = spec.observations[spec.images[0]].shape[0] if spec.images else IMAGE_SIZE
        return match_keys(spec, {"state": (5,), "agent_pos": (2,), "image": (size, size, 3)}, self.environment.keys)

    def _simulator(self, spec: Spec, name: SimulatorName | None, size: int | None) -> Simulator:
        if spec.action_size != 2:
            raise SettingsError(f"The policy's action has size {spec.action_size}, and Push-T takes 2. Check --env.")
        if name not in ("reference", "fast", None):
            raise SettingsError(f"There is no simulator {name!r}. Use reference or fast.")
        compiled = size in (None, IMAGE_SIZE) and self._options["block_cog"] is None and not self._options["damping"]
        if name == "fast" and not compiled:
            raise SettingsError(
                f"The fast simulator draws {IMAGE_SIZE} x {IMAGE_SIZE} frames only, and has no block_cog or damping. "
                "Use --sim reference."
            )
        pushers = len(self.agents) or 1
        if compiled and name != "reference":
            return FastSimulator(self.goal, self._options["legacy"], draws=size is not None, pushers=pushers)
        return ReferenceSimulator(self._options, size, pushers)

    def protocol(self) -> dict[str, Any]:
        return {**_DEFAULTS, **self.environment.kwargs, "success_coverage": geometry.SUCCESS_COVERAGE}

    def published(self, spec: Spec) -> list[Published]:
        standard = np.allclose(self.goal, geometry.GOAL_POSE, rtol=0, atol=1e-3) and self._options["legacy"]
        if not standard or self._options["block_cog"] is not None or self._options["damping"]:
            return []
        return _PUBLISHED_IMAGE if spec.images else _PUBLISHED_STATE

    def success(self) -> str | None:
        return "share of episodes that reach the goal within max_steps"

    def film(
        self, seed: int, snapshots: np.ndarray, actions: np.ndarray, plans: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        return (pictures.draw_plan(state, self.goal, plan) for state, plan in zip(snapshots, plans, strict=True))

    def places(self, actions: np.ndarray) -> np.ndarray:
        return actions.reshape(*actions.shape[:-1], -1, 2) / WORLD_SIZE

    def plot_starts(self, figure: "Figure", starts: np.ndarray, successes: np.ndarray) -> None:
        pictures.plot_starts(figure, self.goal, starts, successes)

    def demonstrate(self, seeds: Sequence[int], saved: int) -> Generator[Arrays, None, None]:
        for states, actions, _ in with_the_mouse(PushTEnv(**self._options), seeds, saved):
            yield self.demonstration(states, actions)

    def correct(
        self, policy: Policy, seeds: Sequence[int], saved: int, failure: Callable[[int], np.ndarray | None]
    ) -> Generator[Arrays, None, None]:
        pilot = Pilot(policy, self._matches(policy.spec), self.goal)
        for states, actions, taken_over in with_the_mouse(PushTEnv(**self._options), seeds, saved, pilot):
            yield self.demonstration(states, actions) | {INTERVENTION: taken_over[:, None]}

    def demonstration(self, snapshots: np.ndarray, actions: np.ndarray) -> Arrays:
        frames = np.stack([drawing.draw(state, self.goal, IMAGE_SIZE) for state in snapshots])
        return {"img": frames, "state": snapshots.astype(np.float32), "action": actions.astype(np.float32)}
