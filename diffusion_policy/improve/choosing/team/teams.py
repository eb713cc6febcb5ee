"""Making a member of a team out of a single-agent policy."""

from contextlib import closing
from dataclasses import replace
from typing import cast

import numpy as np

from diffusion_policy.actions.offsets import OffsetsConfig
from diffusion_policy.encoders.vector import Vector, VectorConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.improve.settings import Practice
from diffusion_policy.policy.choosing import ChoosingNetwork, Network, build_network, proposer_of
from diffusion_policy.policy.config import Choosing, PolicyConfig, Teamwork
from diffusion_policy.tasks.keys import match_keys
from diffusion_policy.tasks.task import Task, TeamTask

MEMORY_WIDTH = 64


def require_fit(task: Task, settings: Practice) -> None:
    if settings.for_teams and not task.agents:
        raise SettingsError(
            f"{settings.algo} trains a team, and {task.name} has one agent. Use --algo apex, or name a team's "
            f"environment with --env {task.team_env or 'pettingzoo:ID'}."
        )
    if task.agents and not settings.for_teams:
        raise SettingsError(f"{task.name} has several agents, and {settings.algo} trains one. Use --algo qmix.")


def teamwork(config: PolicyConfig, task: Task, settings: Practice) -> Teamwork:
    """The chooser also sees each vector of an agent's observation that the policy does not take whole."""
    spec, offered = config.spec, cast(TeamTask, task).offered(config.spec)
    keys = {name: key for name, key in task.environment.keys.items() if name in spec.observations}
    parts = [part for selection in match_keys(spec, offered, keys)[0].values() for part in selection.parts]
    taken = {part.key for part in parts if part.span is None} | spec.observations.keys()
    extras = {key: shape[0] for key, shape in offered.items() if len(shape) == 1 and key not in taken}
    return Teamwork(
        agents=task.agents,
        extras=extras,
        # Their scale comes from starts alone, which a velocity soon leaves far behind.
        encoders=tuple(VectorConfig(features=(name,), squashed=True) for name in extras),
        # Only where an action is a place that the policy observes is it known what holding still means.
        hold=isinstance(config.codecs[0], OffsetsConfig) and config.codecs[0].covers(spec),
        memory=MEMORY_WIDTH * settings.recurrent,
    )


def fit_extras(network: ChoosingNetwork, task: Task) -> None:
    """Scale them by their range over some starts."""
    if vectors := [encoder for encoder in network.partners if isinstance(encoder, Vector)]:
        with closing(task.simulator(network.config.outer_spec, None)) as simulator:
            simulator.reset(seeds := RECORDING_SEEDS[: min(64, task.most_side_by_side)])
            seen = simulator.observe(np.arange(len(seeds)))
        for encoder in vectors:
            [name] = encoder.six_d
            encoder.scaling.fit(seen[name].reshape(-1, seen[name].shape[-1]).astype(np.float32))


def as_team(network: Network, task: Task) -> Network:
    """Copies of a single policy, which act as it does, in the form of a team."""
    config = network.config
    if config.outer_spec.agents:
        return network
    alone = config.chooser or Choosing(proposals=1, jitter=0, width=2, layers=1)
    team = build_network(replace(config, chooser=replace(alone, team=Teamwork(agents=task.agents, extras={}))))
    (team if config.chooser else proposer_of(team)).load_state_dict(network.state_dict())
    return team
