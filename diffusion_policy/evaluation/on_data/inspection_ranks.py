"""A dataset's ranking as `inspect` reports it: by the episodes' own numbers, with warnings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diffusion_policy.datasets.checks.findings import MOST_LISTED
from diffusion_policy.datasets.checks.ranking.cameras import Camera
from diffusion_policy.datasets.checks.ranking.order import rank_episodes
from diffusion_policy.datasets.layout import view_of
from diffusion_policy.datasets.source import EpisodeSource, some

MUCH_IDLE = 0.15


def ranks(
    source: EpisodeSource,
    action: str | None,
    vectors: Mapping[str, np.ndarray],
    cameras: Mapping[str, Camera],
    tasks: np.ndarray | None,
) -> tuple[dict[str, Any], list[str]]:
    """Entries of the summary, and warnings. `vectors` are the readable columns, and `tasks` each episode's number."""
    if action is None or not vectors.keys() >= set(source.action_keys):
        return {"idle_share": None, "trimmed_share": None, "lag_steps": None, "ranking": [], "skip_episodes": []}, []
    view, numbers = view_of(source, action), source.episode_numbers.tolist()
    states = {name: values for name, values in vectors.items() if name not in source.action_keys}
    ranking = rank_episodes(
        view.selection.take(vectors.__getitem__),
        states,
        source.episode_ends,
        view.feature,
        names={name: source.columns[name].names for name in states},
        cameras=cameras,
        tasks=tasks,
        progress=True,
    )
    warnings = []
    if ranking.idle_share >= MUCH_IDLE:
        warnings.append(
            f"The robot is idle in {ranking.idle_share:.0%} of the steps, which teaches a policy to wait. "
            f"Training trims the {ranking.trimmed_share:.0%} in idle starts and ends, and keeps the pauses. If the "
            "policy stalls, skip the episodes with long pauses, and record without stopping."
        )
    if odd := sorted(numbers[each.place] for each in ranking.episodes if each.suspect and "camera" in each.faults):
        warnings.append(
            f"A camera has moved, or its view has changed, in episodes {some(odd, MOST_LISTED)}. Put "
            "the camera back as most episodes have it before you run a policy, and record those again or skip them."
        )
    summary = {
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
