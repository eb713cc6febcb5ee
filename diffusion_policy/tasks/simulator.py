"""What the rollout loop drives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Feature, Spec

SimulatorName = Literal["reference", "fast"]


class Step(NamedTuple):
    """One entry for each episode that was stepped."""

    rewards: np.ndarray
    succeeded: np.ndarray
    ended: np.ndarray
    terminated: np.ndarray
    """Ended with nothing more to earn, unlike a time-out."""


class Simulator(Protocol):
    """Episodes that run side by side. `rows` picks some of them; none is ever reset on its own."""

    def reset(self, seeds: Sequence[int]) -> None: ...

    def observe(self, rows: np.ndarray) -> Arrays:
        """name -> (rows, ...)."""
        ...

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step: ...

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        """(rows, ...): what the task needs to draw each episode later."""
        ...

    def close(self) -> None: ...


# MERGED A MuJoCo simulator's state as a list of points, which only a teacher reads.


SCENE = "the simulator's points"
"""The name under which a teacher observes them, as one vector of x, y and z after x, y and z."""
AXIS_M = 0.04
"""A body that is no part of a robot, and can turn, gets two more points: this far along its x and z axes."""
NO_ROBOT = -1


@dataclass(frozen=True)
class SceneLayout:
    """The points are the origins of `bodies`, then the `sites`, and then those on the axes of `turning` bodies."""

    bodies: list[int]
    sites: list[int]
    turning: list[int]
    names: list[str]
    robots: list[int]
    """For each point, the root body of the robot that it belongs to, or `NO_ROBOT`."""

    @classmethod
    def of(cls, model: Any) -> Self:
        """A robot is a tree of bodies that has an actuator, or that is welded to a mocap body."""
        import mujoco

        kinds, (targets, _) = mujoco.mjtTrn, model.actuator_trnid.T
        driven = [
            *model.jnt_bodyid[targets[model.actuator_trntype == kinds.mjTRN_JOINT.value]],
            *model.site_bodyid[targets[model.actuator_trntype == kinds.mjTRN_SITE.value]],
        ]
        welds = (model.eq_type == mujoco.mjtEq.mjEQ_WELD.value) & (model.eq_objtype == mujoco.mjtObj.mjOBJ_BODY.value)
        pairs = np.column_stack([model.eq_obj1id, model.eq_obj2id])[welds]
        is_mocap = model.body_mocapid[pairs] >= 0
        driven += list(pairs[is_mocap[:, ::-1]])
        roots = np.where(np.isin(model.body_rootid, model.body_rootid[driven]), model.body_rootid, NO_ROBOT)
        bodies = [body for body in range(1, model.nbody) if body not in pairs[is_mocap]]  # Those only lead a robot.
        sites = np.flatnonzero(~np.isin(model.site_bodyid, pairs[is_mocap])).tolist()
        jointed = model.jnt_bodyid[model.jnt_type != mujoco.mjtJoint.mjJNT_SLIDE.value]
        turning = [body for body in np.unique(jointed).tolist() if roots[body] == NO_ROBOT]
        names = [model.body(body).name or f"body {body}" for body in range(model.nbody)]
        axes = [f"the {axis} axis of {names[body]}" for body in turning for axis in "xz"]
        owners = [*roots[bodies].tolist(), *roots[model.site_bodyid[sites]].tolist(), *[NO_ROBOT] * len(axes)]
        site_names = [model.site(site).name or f"site {site}" for site in sites]
        return cls(bodies, sites, turning, [*(names[body] for body in bodies), *site_names, *axes], owners)

    def observed_by(self, spec: Spec) -> Spec:
        """`spec` with the points as a further observation."""
        return replace(spec, observations=spec.observations | {SCENE: Feature("vector", (3 * len(self.names),))})

    def of_states(self, model: Any, states: np.ndarray) -> np.ndarray | None:
        """The points at each of MuJoCo's flat `states`: the time, the positions and the velocities. None for others."""
        import mujoco

        if states.shape[1] != 1 + model.nq + model.nv:
            return None
        data, scenes = mujoco.MjData(model), []
        for state in states:
            data.qpos[:] = state[1 : 1 + model.nq]
            mujoco.mj_kinematics(model, data)
            scenes.append(self.read(data))
        return np.stack(scenes)

    def read(self, data: Any) -> np.ndarray:
        axes = data.xmat[self.turning].reshape(-1, 3, 3)[..., ::2].swapaxes(1, 2)
        points = [data.xpos[self.bodies], data.site_xpos[self.sites], data.xpos[self.turning][:, None] + AXIS_M * axes]
        return np.concatenate([each.ravel() for each in points], dtype=np.float32)
