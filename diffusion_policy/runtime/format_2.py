"""Formats 1 and 2 stored roles that were guessed. This keeps those that the stored ranges and names bear out.

The others become unknown, so a controller raises an error where it would have held with a value that moves the robot.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from diffusion_policy.runtime.names import GRIPPER_TOPS, Hint, hint, hints
from diffusion_policy.spec import Feature, Response, Role, Rotation, Spec

ALIKE = 0.25
"""Two ranges are alike if their ends differ by less than this share of the action's range."""
TURN_A_STEP = 1 / 72
"""In turns. It stands in for the change of a rotation whose stored change is that of its wrap."""


def made_safe(spec: Spec, tracked: Collection[int] = ()) -> Spec:
    """`tracked` are the action's entries that are known to follow an observed entry, whatever their ranges."""
    action, counterparts = spec.action, _counterparts(spec)
    named, roles = hints(action.names, spec.action_size), list(action.roles or [None] * spec.action_size)
    for index, role in enumerate(roles):
        follows = index in tracked or index in counterparts
        roles[index] = _borne_out(spec, index, role, named[index], follows=follows, any_follow=bool(counterparts))
    for each in action.rotations:  # An orientation was told by its size, which is sound.
        if action.roles and action.roles[each.start] == "position":
            roles[each.entries] = ["position"] * len(roles[each.entries])
        elif len(set(roles[each.entries])) > 1:
            roles[each.entries] = [None] * len(roles[each.entries])
    rest = [0.0 if role in ("step", "velocity") else None for role in roles]
    for each in action.rotations:
        if each.kind != "axis-angle" and rest[each.start] is not None:
            rest[each.start + each.kind.index("w")] = 1.0
    responses = tuple(counterparts.get(index) if role == "position" else None for index, role in enumerate(roles))
    action = replace(action, roles=tuple(roles), rest=tuple(rest), responses=responses)
    return replace(spec, action=_with_wraps(action))


def _borne_out(
    spec: Spec, index: int, role: Role | None, named: Hint | None, *, follows: bool, any_follow: bool
) -> Role | None:
    action = spec.action
    if named == "force" or role is None:
        return None
    if not (action.low and action.high):
        agrees = named == "position" or follows if role == "position" else named == role == "velocity"
        return role if agrees and (role == "velocity" or named not in ("step", "velocity")) else None
    low, high = action.low[index], action.high[index]
    # A simulator's box of -1 to 1 holds steps and a gripper.
    boxed = bool(spec.action_low and spec.action_high and (spec.action_low[index], spec.action_high[index]) == (-1, 1))
    if named in ("step", "velocity"):
        return named if role == "velocity" and low <= 0 <= high else None
    if role == "velocity":
        scaled = boxed or (max(-low, high) == 1 and low <= 0 <= high)
        return "position" if follows and named == "position" else "step" if scaled and not (follows or named) else None
    if role == "position":
        return role if follows or named == "position" or (low == high and any_follow) else None
    usual = (low, high) in [(0, top) for top in GRIPPER_TOPS]
    switched = low < 0 < high and action.change is not None and math.isclose(action.change[index], high - low)
    if named == "gripper":  # With a middle value that means "stay", it runs from 0 to 2 or from -1 to 1.
        return role if follows or switched or boxed or (low * high >= 0 and (low, high) != (0, 2)) else None
    return role if boxed or switched or (follows and (usual or low != 0)) else None


def _counterparts(spec: Spec) -> dict[int, Response | None]:
    """The action's entries whose ranges are those of the observed entries that lie in the same order.

    Each has its observed entry, if there is no doubt which that is.
    """
    if not (spec.action.low and spec.action.high):
        return {}
    own = np.array([spec.action.low, spec.action.high])
    spans, size, matches = own[1] - own[0], spec.action_size, []
    for name in spec.vectors:
        feature = spec.observations[name]
        if not (feature.low and feature.high) or hint(name) in ("velocity", "force"):
            continue
        seen, speeds = np.array([feature.low, feature.high]), hints(feature.names, feature.shape[0])
        for shift in range(1 - size, feature.shape[0]):
            entries = np.arange(max(0, -shift), min(size, feature.shape[0] - shift))
            gaps = np.abs(own[:, entries] - seen[:, entries + shift]).max(0)
            alike = entries[gaps < ALIKE * spans[entries]]
            if len(alike) >= min(
                2, feature.shape[0]
            ):  # Among those, a joint that hardly moved is judged by the others.
                alike = entries[gaps < ALIKE * spans[entries].clip(min=0.25 * np.median(spans[alike]))]
                matches.append((name, shift, [at for at in alike.tolist() if speeds[at + shift] != "velocity"]))
    found: dict[int, Response | None] = {}
    for name, shift, alike in sorted(matches, key=lambda match: (-len(match[2]), abs(match[1]))):
        rivals = sum(other[1] == 0 and set(alike) <= set(other[2]) for other in matches)
        if found.keys().isdisjoint(alike):
            found |= {at: Response(name, at) if shift == 0 and rivals == 1 and spans[at] else None for at in alike}
    return found


def _with_wraps(action: Feature) -> Feature:
    """An angle or an axis-angle that wrapped in the demonstrations shows as a change of a whole turn in one step."""
    if not (action.low and action.high and action.change):
        return action
    low, high, change = (np.array(each) for each in (action.low, action.high, action.change))
    candidates = [
        Rotation(index, "angle", period, -period / 2 if low[index] < -period / 4 else 0.0, learnt=False)
        for index in range(len(low))
        for period in (math.tau, 360.0)
        if 0.97 * period < change[index] < 1.002 * period > high[index] - low[index]
    ]
    flips = []
    for start in range(len(low) - 2):
        own = slice(start, start + 3)
        mirrored = (np.abs(low[own] + high[own]) < 0.1 * change[own] + 1e-6).all() and high[own].max() <= math.pi
        if mirrored and 0.97 * math.tau < (size := np.linalg.norm(change[own])) < 1.3 * math.tau:
            flips.append((-size, start))
    candidates += [Rotation(start, "axis-angle", learnt=False) for _, start in sorted(flips)]
    for each in candidates:
        if not any(map(action.rotation_at, range(each.start, each.entries.stop))):
            change[each.entries] = TURN_A_STEP * each.period
            # An entry that keeps to the two ends of its range, because it wraps there, was taken for a gripper.
            roles = tuple(
                "position" if (at, role) == (each.start, "gripper") else role
                for at, role in enumerate(action.roles or ())
            )
            action = replace(action, rotations=(*action.rotations, each), change=tuple(change.tolist()), roles=roles)
    return action
