"""Our `Controller` behind LeRobot's interface for a policy."""

from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from lerobot.policies import PreTrainedPolicy
from torch import Tensor

from diffusion_policy import Controller, load
from diffusion_policy.configs import require_known
from diffusion_policy.deploy.lerobot_robot import (
    ACTION,
    POLICY_FOLDER,
    POLICY_TYPE,
    PREFIX,
    UnitsCheck,
    Wiring,
    joint_names,
    pace_for_loop,
    require_step_guard,
)
from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.observations import as_array
from diffusion_policy.runtime.policy import about
from diffusion_policy.runtime.predictor import ServerOptions
from diffusion_policy.spec import INSTRUCTION
from diffusion_policy.tasks.loading import download_policy
from lerobot_policy_dp import hooks
from lerobot_policy_dp.configuration_dp import DPConfig, refuse_training


class DPPolicy(PreTrainedPolicy):
    """A diffusion policy for LeRobot. In a loop of your own, call `meet` once, and `reset` before each episode."""

    config_class, name = DPConfig, POLICY_TYPE

    def __init__(self, config: DPConfig, **_: Any) -> None:
        super().__init__(config)
        hooks.install(DPPolicy)
        if config.server and not config.server.startswith(("ws://", "wss://")):
            raise SettingsError(f"--policy.server is {config.server!r}. Write ws://HOST:PORT.")
        self.policy = load(config.server or _policy_folder(config), device=config.device)
        self._names = joint_names(self.policy.spec, config.names)
        config.action_feature_names = self._names[ACTION]
        options = [name for name, each in signature(Controller).parameters.items() if each.kind is each.KEYWORD_ONLY]
        require_known(config.controller, options, " for --policy.controller")
        self._options = config.controller_options
        self._takeovers = self._under_way = False
        """Whether the next controller goes on with a task, and so must not lead the robot back to its start."""
        self._try_options()
        self._wiring: Wiring | None = None
        self._seeds: Sequence[int] | None = None
        self.controllers: list[Controller] = []
        """One controller for each row of the batch, from an episode's first step on."""

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: DPConfig | None = None, **options: Any
    ) -> Self:
        config = config or DPConfig.from_pretrained(pretrained_name_or_path, **options)
        config.pretrained_path = Path(pretrained_name_or_path)
        return cls(config)

    def meet(
        self,
        observed: Sequence[str],
        commanded: Sequence[str],
        *,
        fps: float | None = None,
        seeds: Sequence[int] | None = None,
        use_degrees: Mapping[str, bool] | None = None,
        simulated: bool = False,
        takeovers: bool = False,
    ) -> None:
        """Tell the policy the robot's names for the entries of `observation.state` and of its action.

        `seeds` has one for each row. `use_degrees` is from `declared_degrees`; without it, the first reading has to
        show the units. With `takeovers`, a reset may come mid-task, so only the first episode is eased in.
        """
        spec, self._wiring = self.policy.spec, None  # It stays None if anything is refused.
        wiring = Wiring(spec, self._names, self.config.cameras, observed, commanded)
        self._units = UnitsCheck(spec, self._names, use_degrees or {}, self.config.units, simulated=simulated)
        self._options, self._takeovers = self.config.controller_options, takeovers
        if fps:
            self._options |= pace_for_loop(spec, self._names[ACTION], fps, self._options["speed"])
            self._try_options()
        if not simulated:
            require_step_guard(spec, self.config.controller)
        self._wiring, self._seeds = wiring, seeds

    def reset(self) -> None:
        self._under_way &= self._takeovers
        self._close_controllers()

    def _try_options(self) -> None:
        """Make a controller and close it, so that a bad option is refused before the robot moves."""
        self.policy.controller(self.config.seed, **self._options).close()

    def _close_controllers(self) -> None:
        for controller in self.controllers:
            controller.close()
        self.controllers = []

    def drop_queued_actions(self) -> None:
        """Forget the plan, as LeRobot asks when the instruction changes. The robot goes on from where it is."""
        self._close_controllers()

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        """The next action, (batch, action size), in the robot's order and units."""
        if (wiring := self._wiring) is None:
            raise SettingsError(
                "The robot's joints have not been named, and they are never matched by position. Use lerobot-rollout "
                "or lerobot-eval, or first call policy.meet(state_names, action_names)."
            )
        frames = _rows(batch)
        if not self.controllers:
            self._units.check_reading(wiring.joints(frames[0]))
            if frames[1:] and (self._options["record"] or ServerOptions.of(about(self.policy)).records):
                raise SettingsError("Trials are recorded one at a time. Pass --eval.batch_size=1.")
            options = self._options | ({"ease_in": False} if self._under_way else {})
            # Before any controller is kept, so that none is left without its start if an observation is refused.
            starts = [wiring.standing(frame) for frame in frames]
            for row, start in enumerate(starts):
                seed = self._seeds[row] if self._seeds and self.config.seed is None else self.config.seed
                self.controllers.append(self.policy.controller(seed, **options))
                self.controllers[-1].reset(last_action=start)
        with torch.inference_mode(False):  # The first plan traces the network, which that mode does not allow.
            actions = [each.act(wiring.observation(frames[row])) for row, each in enumerate(self.controllers)]
        self._under_way = self._takeovers or not any(each.easing for each in self.controllers)
        return torch.from_numpy(np.stack([wiring.command(action) for action in actions]))

    def predict_action_chunk(self, *_: Any, **__: Any) -> NoReturn:
        self.chunk_inference_spec()

    def chunk_inference_spec(self) -> NoReturn:
        raise SettingsError(
            "Its controller has to see every step. To plan while the robot moves, pass "
            """--policy.controller='{"background": true}'."""
        )

    def forward(self, batch: dict[str, Tensor]) -> NoReturn:
        refuse_training()

    def get_optim_params(self) -> NoReturn:
        refuse_training()


def _policy_folder(config: DPConfig) -> Path:
    if config.pretrained_path is None:
        raise SettingsError("Give --policy.path a folder from: diffusion-policy export RUN --to lerobot")
    if (folder := Path(config.pretrained_path)).is_dir():
        return folder / POLICY_FOLDER
    name = "@".join(filter(None, [folder.as_posix(), config.pretrained_revision]))
    return download_policy(name, f"{POLICY_FOLDER}/")


def _rows(batch: dict[str, Any]) -> list[dict[str, Any]]:
    arrays = {key: as_array(value) for key, value in batch.items() if key.startswith(PREFIX)}
    count, told = len(next(iter(arrays.values()))), batch.get(INSTRUCTION, "")
    columns = arrays | {INSTRUCTION: [told] * count if isinstance(told, str) else told}
    return [{key: values[row] for key, values in columns.items()} for row in range(count)]
