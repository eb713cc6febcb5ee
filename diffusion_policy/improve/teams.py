"""Making a member of a team out of a single-agent policy."""

from contextlib import closing

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.features.scaling import MinMax
from diffusion_policy.improve.settings import Practice
from diffusion_policy.policy.body import BodyObserver
from diffusion_policy.policy.config import Teamwork
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.tasks.keys import match_keys
from diffusion_policy.tasks.task import Task, TeamTask

MEMORY_WIDTH = 64


def require_fit(task: Task, settings: Practice) -> None:
    if settings.for_teams and not task.agents:
        raise SettingsError(
            f"{settings.algo} trains a team, and {task.name} has one agent. Use --algo apex, or name a team's "
            "environment with --env pusht-pair or --env pettingzoo:ID."
        )
    if task.agents and not settings.for_teams:
        raise SettingsError(f"{task.name} has several agents, and {settings.algo} trains one. Use --algo qmix.")


def teamwork(network: PolicyNetwork, task: TeamTask, settings: Practice) -> Teamwork:
    """The chooser also sees each vector of an agent's observation that the policy does not take whole."""
    config, spec = network.config, network.config.spec
    keys = {name: key for name, key in task.environment.keys.items() if name in spec.observations}
    parts = [part for selection in match_keys(spec, task.offered, keys)[0].values() for part in selection.parts]
    taken = {part.key for part in parts if part.span is None} | spec.observations.keys()
    extras = {key: shape[0] for key, shape in task.offered.items() if len(shape) == 1 and key not in taken}
    anchored = config.anchor and config.anchor.stop - config.anchor.start == spec.action_size
    return Teamwork(
        agents=task.agents,
        extras=extras,
        places=tuple(name for name in task.places if name in extras and isinstance(network.observer, BodyObserver)),
        # Only where an action is a place that the policy observes is it known what holding still means.
        hold=bool(network.reach or (anchored and not network.action_scaler.rotations)),
        memory=MEMORY_WIDTH * settings.recurrent,
    )


def fit_extras(network: PolicyNetwork, task: Task) -> None:
    """Scale them by their range over some starts."""
    partners, count = network.partners, min(64, task.most_side_by_side)
    if partners is None or not partners.vectors:
        return
    with closing(task.simulator(network.config.outer_spec, None)) as simulator:
        simulator.reset(RECORDING_SEEDS[:count])
        seen = simulator.observe(np.arange(count))
    for name, scaler in zip(partners.vectors, partners.scalers, strict=True):
        assert isinstance(scaler, MinMax)
        scaler.fit(seen[name].reshape(-1, seen[name].shape[-1]).astype(np.float32))
