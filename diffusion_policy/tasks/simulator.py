"""The simulator interface that rollouts drive, and a MuJoCo scene as a list of points for a privileged teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Feature, Spec

SimulatorName = Literal["reference", "fast"]

SCENE = "the simulator's points"
"""The observation key under which a teacher gets the scene's points, flattened to (3 * points,)."""
AXIS_M = 0.04
"""A body that can turn, and is not part of a robot, gets two more points, this far along its x and z axes."""
NO_ROBOT = -1


class Step(NamedTuple):
    """The outcome of one step. Each array has shape (rows,), with an entry for each episode that was stepped."""

    rewards: np.ndarray
    succeeded: np.ndarray
    ended: np.ndarray
    terminated: np.ndarray
    """Whether the episode ended with no more reward to earn, as opposed to running out of time."""


class Simulator(Protocol):
    """A batch of episodes that are always reset together. `rows` holds the indices of the episodes to act on."""

    def reset(self, seeds: Sequence[int]) -> None: ...

    def observe(self, rows: np.ndarray) -> Arrays:
        """Return each observation by name, with shape (rows, ...)."""

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step: ...

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        """Return the state, (rows, ...), that the task needs to draw each episode later."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class SceneLayout:
    """The 3D points that describe a MuJoCo scene: the origins of `bodies`, `sites`, and two axes per `turning` body."""

    bodies: list[int]
    sites: list[int]
    turning: list[int]
    names: list[str]
    robots: list[int]
    """For each point, the root body of the robot that it belongs to, or `NO_ROBOT`."""

    @classmethod
    def of(cls, model: Any) -> Self:
        """Choose a MuJoCo model's points. A robot is a body tree that has an actuator or is welded to a mocap body."""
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
        bodies = [body for body in range(1, model.nbody) if body not in pairs[is_mocap]]  # Mocap bodies are targets.
        sites = np.flatnonzero(~np.isin(model.site_bodyid, pairs[is_mocap])).tolist()
        jointed = model.jnt_bodyid[model.jnt_type != mujoco.mjtJoint.mjJNT_SLIDE.value]
        turning = [body for body in np.unique(jointed).tolist() if roots[body] == NO_ROBOT]
        names = [model.body(body).name or f"body {body}" for body in range(model.nbody)]
        axes = [f"the {axis} axis of {names[body]}" for body in turning for axis in "xz"]
        owners = [*roots[bodies].tolist(), *roots[model.site_bodyid[sites]].tolist(), *[NO_ROBOT] * len(axes)]
        site_names = [model.site(site).name or f"site {site}" for site in sites]
        return cls(bodies, sites, turning, [*(names[body] for body in bodies), *site_names, *axes], owners)

    def observed_by(self, spec: Spec) -> Spec:
        """Return `spec` with the points as a further observation."""
        return replace(spec, observations=spec.observations | {SCENE: Feature("vector", (3 * len(self.names),))})

    def of_states(self, model: Any, states: np.ndarray) -> np.ndarray | None:
        """Return the points (steps, 3 * points) of flat (time, qpos, qvel) `states`, or None if their size is wrong."""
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
        """Return the points of a MuJoCo `data`, (3 * points,), in metres in the world frame."""
        axes = data.xmat[self.turning].reshape(-1, 3, 3)[..., ::2].swapaxes(1, 2)
        points = [data.xpos[self.bodies], data.site_xpos[self.sites], data.xpos[self.turning][:, None] + AXIS_M * axes]
        return np.concatenate([each.ravel() for each in points], dtype=np.float32)
