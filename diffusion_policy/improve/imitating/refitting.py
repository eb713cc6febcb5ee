"""Fitting the alarm and the guards again, to the demonstrations and to the latest successes of practice."""

from collections import deque
from dataclasses import replace

import numpy as np

from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.bounds import with_bounds
from diffusion_policy.datasets.profile.steps import Steps
from diffusion_policy.improve.experience import Columns
from diffusion_policy.improve.imitating.demonstrations import Taught
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.watch.usual import Usual, thumbnails
from diffusion_policy.spec import Spec
from diffusion_policy.training.alarm import usual_plans, with_practised
from diffusion_policy.training.checks import quick_to_sample
from diffusion_policy.training.recipes.geometry import in_any_world
from diffusion_policy.transforms.base import ACTIONS

MOST_EPISODES = 100


class Practised:
    """Keeps the latest step of each window of some episodes: the vectors, the action, and thumbnails of the frames."""

    def __init__(self, taught: Taught | None) -> None:
        self._taught = taught
        self._episodes: dict[bool, deque[Columns]] = {kind: deque(maxlen=MOST_EPISODES) for kind in (True, False)}
        """By whether they are demonstrations."""
        self._first_spec: Spec | None = None

    def add(self, spec: Spec, windows: Tensors, spans: np.ndarray, *, demonstrated: bool) -> None:
        for start, stop in spans.tolist():
            steps = {name: windows[name][start:stop, -1].numpy().copy() for name in spec.vectors}
            steps |= {name: thumbnails(windows[name][start:stop, -1].numpy()) for name in spec.images}
            steps[ACTIONS] = windows[ACTIONS][start:stop, spec.executed.start].numpy().copy()
            self._episodes[demonstrated].append(steps)

    def refit(self, network: PolicyNetwork) -> None:
        """Widen the ranges and the alarm to take in what was practised.

        The largest step stays as demonstrated. Exploration reaches that guard, so each fit would double it.
        """
        if not self._episodes[False]:
            return
        config, episodes = network.config, [*self._episodes[True], *self._episodes[False]]
        self._first_spec = spec = self._first_spec or config.spec
        steps = {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}
        lengths, vectors = [len(each[ACTIONS]) for each in episodes], {name: steps[name] for name in spec.vectors}
        if spec.action.low:
            wider = with_bounds(spec, Steps(steps[ACTIONS], vectors, episode_spans(np.cumsum(lengths))), spec)
            spec = replace(wider, action=replace(wider.action, change=spec.action.change))
            network.config = config = replace(config, spec=in_any_world(spec, config.codecs))
            network.take_ranges()
        if config.usual:
            numbers = np.repeat(np.arange(len(episodes)), lengths)
            usual = with_practised(Usual.from_plain(config.usual), steps, [*vectors.values()], numbers)
            if self._taught:
                usual = replace(usual, plans=usual_plans(quick_to_sample(TorchPolicy(network)), self._taught.data))
            network.config = replace(config, usual=usual.to_plain())
