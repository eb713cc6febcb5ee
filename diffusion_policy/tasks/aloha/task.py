"""`aloha/transfer-cube`."""

from collections.abc import Callable
from functools import partial

from diffusion_policy.spec import Spec
from diffusion_policy.tasks.aloha.world import Aloha
from diffusion_policy.tasks.arms.task import ScriptedTask


class TransferCube(ScriptedTask):
    packages = ("gym-aloha",)
    demonstrations = 50
    max_steps = 400
    """ACT's. gym-aloha registers 300."""
    control_hz = 50.0
    action_roles = (("position",) * 6 + ("gripper",)) * 2

    def blueprint(self, spec: Spec | None) -> Callable[[], Aloha]:
        return partial(Aloha, room=self.room)
