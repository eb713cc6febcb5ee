"""`drawn:FILE`: a robomimic file with camera frames, drawn from its simulator states, in place of the object's pose."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.download import digest
from diffusion_policy.datasets.formats import open_source
from diffusion_policy.datasets.hdf5.robomimic import MULTI_HUMAN
from diffusion_policy.datasets.zarr.attributes import to_attributes
from diffusion_policy.errors import DataError
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.arms.demonstrations import made_once
from diffusion_policy.tasks.arms.room import room_of_demonstration
from diffusion_policy.tasks.robomimic import recording
from diffusion_policy.tasks.robomimic.world import Robosuite

PREFIX = "drawn:"
STATES = "full_state"
"""The column that keeps the simulator's states for a teacher. Beside cameras, no policy observes it."""


def drawn_data(name: str, *, moved: bool = False) -> Path:
    """It is found again by its numbers, wherever the file has moved."""
    with open_source(name.removeprefix(PREFIX)) as source:
        if (env := recording.recorded_env(source)) is None or "states" not in source.columns:
            raise DataError(
                f"Frames cannot be drawn for {source.path}: that needs its `states`, and `env_args` that name a "
                f"robosuite task. Use the file as robomimic gives it, or leave out {PREFIX}"
            )
        recorded, cameras = recording.recorded_options(source, env), recording.standard_cameras(env)
        options = {key: value for key, value in recorded.items() if key in recording.PHYSICAL_OPTIONS}
        kept = [*filter(recording.ROBOT_STATE.fullmatch, source.columns), *source.action_keys]
        arguments = {"env_name": recording.env_name(env), "type": recording.ROBOSUITE_TYPE, "env_kwargs": options}
        attributes = to_attributes(source, kept) | {"env_args": arguments}
        identity = [arguments, source.validation_episodes, digest(source, ["states", *kept]), STATES]
        content = json.dumps(identity + [MULTI_HUMAN] * (MULTI_HUMAN in attributes), sort_keys=True)

        def episodes() -> Iterator[Arrays]:
            with closing(Robosuite(recording.env_name(env), recording.with_defaults(env, options), cameras)) as world:
                world.reset(0)
                positions, size = world.model.nq, 1 + world.model.nq + world.model.nv
                if source.columns["states"].shape != (size,):
                    raise DataError(
                        f"The states of {source.path} have shape {source.columns['states'].shape}, and {env} has "
                        f"{size} numbers. Use a file that robosuite 1.2 to 1.5 recorded."
                    )
                for number, (start, stop) in enumerate(pairwise([0, *source.episode_ends.tolist()])):
                    if moved:
                        world.room = room_of_demonstration(number, moved)
                        world.reset(number)
                    steps = []
                    for state in (states := source.read("states", start, stop)):
                        world.pose(state[1 : 1 + positions])  # After the time, and before the velocities.
                        steps.append(world.observe(cameras))
                    frames = {key: np.stack([step[key] for step in steps]) for key in cameras}
                    yield frames | {key: source.read(key, start, stop) for key in kept} | {STATES: states}

        cached = f"{env}-{hashlib.sha256(content.encode()).hexdigest()[:16]}"
        return made_once(cached, episodes(), len(source.episode_ends), attributes, moved=moved)
