"""What a policy knows of the data that it was trained on, whether it is a checkpoint, an export or a server."""

from dataclasses import dataclass, field, replace

import msgspec

from diffusion_policy import kinds
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import CheckpointError
from diffusion_policy.policy.config import Environment
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.spec import Spec


@dataclass(frozen=True)
class _Stated:
    """The fields are those of `PolicyConfig`."""

    columns: dict[str, str] = field(default_factory=dict)
    action_columns: str | None = None
    layout_task: str | None = None
    task_texts: dict[str, str] = field(default_factory=dict)
    trained_on: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Origin(_Stated):
    spec: Spec


def origin_of(policy: Policy, source: EpisodeSource) -> Origin:
    facts = about(policy)
    try:
        origin = Origin(spec=policy.spec, **vars(msgspec.convert(facts.get("data", {}), _Stated)))
        environment = msgspec.convert(facts.get("environment"), Environment | None)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The policy's description is damaged ({error}). Export or serve it again.") from error
    # An export that states nothing calls its features by their columns, unless its task named them.
    named = all(name.partition("[")[0] in source.columns for name in policy.spec.vectors + policy.spec.sensors)
    if "data" in facts or named or not environment or not kinds.lookup("tasks", environment.id):
        return origin
    return replace(origin, layout_task=environment.id)
