"""Each entry's range and, for the action, its largest change in one step."""

from dataclasses import replace

import numpy as np

from diffusion_policy.datasets.identity import stretches_within
from diffusion_policy.datasets.profile.rotations import continuous
from diffusion_policy.datasets.profile.steps import Steps
from diffusion_policy.runtime.rotations import distance
from diffusion_policy.spec import Feature, Spec

STRAY_SHARE, STRAY_RANGES = 0.002, 10
"""A fault of the recording is at most this share of an entry's values, this many ranges beyond the others."""


def with_bounds(spec: Spec, steps: Steps, earlier: Spec | None = None) -> Spec:
    """`spec` with the bounds of these steps. Those of an `earlier` policy, which is being fine-tuned, still count."""
    observations = {
        name: _with_range(spec.observations[name], steps.vectors[name], earlier.observations[name] if earlier else None)
        for name in spec.vectors
    }
    steps = without_strays(steps)
    actions, before = continuous(spec.action, steps.actions, steps.spans), earlier.action if earlier else None
    rows = np.flatnonzero(steps.remaining)
    change = distance(spec.action, actions[rows + 1], actions[rows]).max(0, initial=0)
    change = np.maximum(change, (before and before.change) or 0)
    action = replace(_with_range(spec.action, actions, before), change=tuple(change.tolist()))
    return replace(spec, action=action, observations=spec.observations | observations)


def no_wider(spec: Spec, earlier: Spec) -> Spec:
    """`spec` with the action's range and change kept within those of `earlier`, where that has them."""
    now, before = spec.action, earlier.action
    low, high, change = (
        tuple(map(pick, getattr(now, name), getattr(before, name) or getattr(now, name)))
        for name, pick in [("low", max), ("high", min), ("change", min)]
    )
    return replace(spec, action=replace(now, low=low, high=high, change=change))


def without_strays(steps: Steps) -> Steps:
    """Without the rows that must not widen what a robot may do. What many stretches hold is rare, but meant."""
    actions = steps.actions
    rising, beyond = np.sort(actions, axis=0), int(np.ceil(STRAY_SHARE * (len(actions) - 1)))
    low, high = rising[beyond], rising[-1 - beyond]
    reach = np.where(high > low, STRAY_RANGES * (high - low), np.inf)
    far = (actions < low - reach) | (actions > high + reach)
    rare = np.logical_or.reduceat(far, steps.spans[:, 0]).sum(0) <= max(1, (len(steps.spans) - 1) / 4)
    strays = far[:, rare].any(1)
    return Steps.within(actions, steps.vectors, stretches_within(steps.spans, ~strays)) if strays.any() else steps


def _with_range(feature: Feature, values: np.ndarray, before: Feature | None) -> Feature:
    low, high = values.min(0), values.max(0)
    if before and before.low and before.high:
        low, high = np.minimum(low, before.low), np.maximum(high, before.high)
    return replace(feature, low=tuple(low.tolist()), high=tuple(high.tolist()))
