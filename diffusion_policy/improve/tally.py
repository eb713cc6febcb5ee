"""Figures about the experience that reached the learner."""

import time
from dataclasses import replace
from statistics import fmean
from typing import Any

from diffusion_policy.improve.experience import Experience

COUNTED = ("practice_episodes", "practice_successes", "simulator_steps", "decisions", "dropped_rounds")


class Tally:
    def __init__(self, latest: dict[str, Any], *, reports_success: bool) -> None:
        """Counts go on from the `latest` metrics of a resumed run."""
        self.counts = {name: latest.get(name, 0) for name in COUNTED}
        self._reports_success = reports_success or bool(latest.get("practice_success"))
        self._rounds: list[tuple[Experience, int]] = []
        self._bytes = self._decisions = 0
        self._since = time.monotonic()
        self.waited_s = 0.0
        """Time in which the learner had nothing to learn from."""

    def add(self, experience: Experience, step: int) -> None:
        self.counts["practice_episodes"] += len(experience.episodes)
        self.counts["practice_successes"] += sum(bool(episode.success) for episode in experience.episodes)
        self.counts["simulator_steps"] += sum(episode.length for episode in experience.episodes)
        self.counts["decisions"] += experience.decisions
        self.counts["dropped_rounds"] += experience.dropped
        self._bytes, self._decisions = self._bytes + experience.size_bytes, self._decisions + experience.decisions
        self._rounds.append((replace(experience, columns={}, first_errors=None), step - experience.version))

    def take(self) -> dict[str, Any]:
        """Totals, and means since the last call that had any rounds."""
        if not self._rounds:
            return {}
        seconds = max(time.monotonic() - self._since, 1e-9)
        episodes = [episode for experience, _ in self._rounds for episode in experience.episodes]
        success = fmean(bool(episode.success) for episode in episodes)
        self._reports_success |= success > 0
        figures = {
            **{name: count for name, count in self.counts.items() if self._reports_success or "success" not in name},
            **({"practice_success": success} if self._reports_success else {}),
            "practice_length": fmean(episode.length for episode in episodes),
            "practice_total_reward": fmean(episode.total_reward for episode in episodes),
            "policy_lag": fmean(lag for _, lag in self._rounds),
            "decisions_per_s": self._decisions / seconds,
            "bytes_per_s": self._bytes / seconds,
            "wait_share": self.waited_s / seconds,
            "actors_heard": len({experience.actor for experience, _ in self._rounds}),
            "nodes_heard": len({experience.node for experience, _ in self._rounds}),
        }
        self._rounds.clear()
        self._bytes = self._decisions = 0
        self._since, self.waited_s = time.monotonic(), 0.0
        return figures
