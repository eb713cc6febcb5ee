"""The measures that a verdict rests on."""

import numpy as np

from diffusion_policy.evaluation.on_data.camera_delay import camera_delays
from diffusion_policy.evaluation.on_data.coverage import measure_coverage
from diffusion_policy.evaluation.on_data.data_result import Part
from diffusion_policy.evaluation.on_data.probes import Errors
from diffusion_policy.evaluation.on_data.ratios import Ratio, paired_ratio, unpaired_ratio
from diffusion_policy.evaluation.on_data.reaction import measure_reaction
from diffusion_policy.evaluation.on_data.replay import Replay

NEGLIGIBLE = 1e-3
"""Of a part's deviation. It is added to both sides of a ratio, so that two errors of nearly nothing are equal."""
TURNS = 0.25
"""The share of the windows in which the baseline errs most."""
WINDOWS_A_SCENE = 32
"""Showing an episode's scene to other robots takes about as many chunks as this many windows."""


class Evidence:
    def __init__(self, replay: Replay, errors: Errors) -> None:
        self.replay, self.errors, self._entries = replay, errors, replay.parts()
        deviations = replay.actions[np.concatenate([replay.judged, replay.seen])].std(0, dtype=float)
        self.deviations = {name: float(deviations[own].mean()) for name, own in self._entries.items()}
        """Of each part's recorded actions."""
        self.moving = [name for name, each in self.deviations.items() if each] or list(self._entries)
        self.main = self.moving[0]
        """The joints, unless only a gripper moves."""
        self.parts = {name: self._part(name) for name in self._entries}
        self.episodes = len(np.unique(errors.episodes))
        self.reaction = measure_reaction(replay, max(2, len(errors.now) // WINDOWS_A_SCENE))
        self.coverage, self.camera_delays = measure_coverage(replay), camera_delays(replay)

    def _part(self, name: str) -> Part:
        errors, own = self.errors, self._entries[name]
        policy, baseline, repeat = (each[:, own].mean(1) for each in (errors.policy, errors.baseline, errors.repeat))
        return Part(
            entries=own,
            error=float(policy.mean()),
            interval=paired_ratio(policy + 1e-30, np.ones(len(policy)), errors.episodes).interval,
            baseline_error=float(baseline.mean()),
            repeat_error=float(repeat.mean()),
            over_baseline=self.ratio(errors.policy, errors.baseline, name),
            over_repeat=self.ratio(errors.policy, errors.repeat, name),
        )

    def ratio(self, top: np.ndarray, bottom: np.ndarray, part: str | None = None) -> Ratio:
        """Of two errors (windows, action size), in one part or in all."""
        return paired_ratio(self._scaled(top, part), self._scaled(bottom, part), self.errors.episodes)

    def at_turns(self) -> Ratio:
        """The policy's error over the baseline's, where going on as before is most wrong."""
        policy, baseline = self._scaled(self.errors.policy, self.main), self._scaled(self.errors.baseline, self.main)
        turns = baseline >= np.quantile(baseline, 1 - TURNS)
        return paired_ratio(policy[turns], baseline[turns], self.errors.episodes[turns])

    def over_seen(self) -> Ratio | None:
        errors = self.errors
        if not len(errors.seen):
            return None
        return unpaired_ratio(
            self._scaled(errors.policy), errors.episodes, self._scaled(errors.seen), errors.seen_episodes
        )

    def _scaled(self, errors: np.ndarray, part: str | None = None) -> np.ndarray:
        """(windows,). Each part is taken over its own deviation, since a gripper seldom has the joints' units."""
        names = [part] if part else self.moving
        scaled = [errors[:, self._entries[name]].mean(1) / (self.deviations[name] or 1) for name in names]
        return np.mean(scaled, axis=0) + NEGLIGIBLE
