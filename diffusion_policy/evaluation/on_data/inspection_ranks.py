"""A dataset's profile and ranking as `inspect` reports them: by the episodes' own numbers, with warnings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diffusion_policy.datasets.checks.findings import MOST_LISTED
from diffusion_policy.datasets.checks.ranking.cameras import Camera
from diffusion_policy.datasets.checks.ranking.order import rank_episodes
from diffusion_policy.datasets.identity import episode_spans, stretches_within
from diffusion_policy.datasets.layout import view_of
from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.datasets.profile.statements import role_statements
from diffusion_policy.datasets.profile.table import profile_remarks
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.spec import Feature, Role, Spec

MUCH_IDLE = 0.15


def ranks(
    source: EpisodeSource,
    action: str | None,
    vectors: Mapping[str, np.ndarray],
    tame: np.ndarray,
    cameras: Mapping[str, Camera],
    tasks: np.ndarray | None,
    statements: Sequence[str],
) -> tuple[dict[str, Any], list[str]]:
    """Entries of the summary, and warnings.

    `vectors` are the readable columns, `tame` marks the rows without outliers, and `tasks` is each episode's number.
    """
    if action is None or not vectors.keys() >= set(source.action_keys):
        unknown = dict.fromkeys(["profile", "idle_share", "trimmed_share", "lag_steps"])
        return unknown | {"ranking": [], "skip_episodes": []}, []
    view, numbers = view_of(source, action), source.episode_numbers.tolist()
    actions, spans = view.selection.take(vectors.__getitem__), episode_spans(source.episode_ends)
    states = {name: values for name, values in vectors.items() if name not in source.action_keys}
    observed = {name: Feature("vector", each.shape[1:], source.columns[name].names) for name, each in states.items()}
    spec = Spec(observations=observed, action=view.feature, control_hz=source.fps)
    words = [*role_statements(_known_roles(source), spec.action_size), *statements]
    spec = fit_profile(spec, states, actions, stretches_within(spans, tame) if tame.any() else spans, words)
    ranking = rank_episodes(actions, states, source.episode_ends, spec, cameras=cameras, tasks=tasks, progress=True)
    warnings = profile_remarks(spec)
    if ranking.idle_share >= MUCH_IDLE:
        warnings.append(
            f"The robot is idle in {ranking.idle_share:.0%} of the steps, which teaches a policy to wait. "
            f"Training trims the {ranking.trimmed_share:.0%} in idle starts and ends, and keeps the pauses. If the "
            "policy stalls, skip the episodes with long pauses, and record without stopping."
        )
    if odd := sorted(numbers[each.place] for each in ranking.episodes if each.suspect and "camera" in each.faults):
        warnings.append(
            f"A camera has moved, or its view has changed, in episodes {some(odd, MOST_LISTED)}. The default "
            "recipe registers them to the other episodes, and says if it cannot. For any other, skip them."
        )
    summary = {
        "profile": {key: spec.to_plain()[key] for key in ("action", "observations")},
        "idle_share": ranking.idle_share,
        "trimmed_share": ranking.trimmed_share,
        "lag_steps": ranking.lag_steps,
        "ranking": [
            {"episode": numbers[each.place], "score": round(each.score, 2), "faults": each.faults}
            for each in ranking.episodes
        ],
        "skip_episodes": sorted(numbers[each.place] for each in ranking.episodes if each.suspect),
    }
    return summary, warnings


def _known_roles(source: EpisodeSource) -> tuple[Role, ...]:
    """Those of the environment that the dataset names."""
    if not isinstance(env := source.attributes.get("env"), str):
        return ()
    from diffusion_policy.tasks.catalogue import task_class  # It imports torch, which other datasets can do without.

    return task_class(env).action_roles
