"""Recovering the robot's profile (each entry's range and role) for policies that were saved in formats 1 and 2.

Format 1 stored no description of the entries, so `with_recovered_profile` recovers what it can from the policy's
scaling. The roles of both formats were guessed, so `made_safe` keeps only those that the stored ranges and names
confirm. The others become unknown, and a controller raises an error where it would have held with a value that moves
the robot.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diffusion_policy.runtime.names import GRIPPER_TOPS, Hint, hint, hints
from diffusion_policy.runtime.selection import select
from diffusion_policy.spec import Feature, Response, Role, Rotation, Spec

ALIKE = 0.25
"""Two ranges are alike if their ends differ by less than this fraction of the action's range."""
TURN_A_STEP = 1 / 72
"""The change per step, in full turns, that is assumed for a rotation whose stored change is a wrap-around jump."""
Scalings = Mapping[str, np.ndarray]
"""A policy's scaling tensors, by the names that format 1 gives them, such as `action_scaler.centre`."""
OFFSET_SPREADS = 10
"""Relative actions were scaled by their standard deviation. At most 1% of any data lies this many deviations out."""
_NAMED: dict[str | None, Role] = {
    "position": "position",
    "step": "velocity",
    "velocity": "velocity",
    "gripper": "gripper",
}
_TENSOR = re.compile(rb"network\.([a-z_.0-9]+\.(?:centre|half_range))J([\x80-\xff]*[\x00-\x7f])")


def made_safe(spec: Spec, tracked: Collection[int] = ()) -> Spec:
    """`spec` with only confirmed roles. The `tracked` action entries are known to follow an observed entry."""
    action, counterparts = spec.action, _counterparts(spec)
    named, roles = hints(action.names, spec.action_size), list(action.roles or [None] * spec.action_size)
    for index, role in enumerate(roles):
        follows = index in tracked or index in counterparts
        roles[index] = _confirmed_role(spec, index, role, named[index], follows=follows, any_follow=bool(counterparts))
    for each in action.rotations:  # An orientation was recognised by its magnitude, which is reliable.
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


def _confirmed_role(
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
    customary = (low, high) in [(0, top) for top in GRIPPER_TOPS]
    switched = low < 0 < high and action.change is not None and math.isclose(action.change[index], high - low)
    if named == "gripper":  # With a middle value that means "stay", it runs from 0 to 2 or from -1 to 1.
        return role if follows or switched or boxed or (low * high >= 0 and (low, high) != (0, 2)) else None
    return role if boxed or switched or (follows and (customary or low != 0)) else None


def _counterparts(spec: Spec) -> dict[int, Response | None]:
    """Find the action entries whose ranges match those of a run of observed entries, in the same order.

    Each index maps to the `Response` of its observed entry, or to None if the match is ambiguous.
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
            if len(alike) >= min(2, feature.shape[0]):
                # A joint that hardly moved is judged by the ranges of the others.
                alike = entries[gaps < ALIKE * spans[entries].clip(min=0.25 * np.median(spans[alike]))]
                matches.append((name, shift, [at for at in alike.tolist() if speeds[at + shift] != "velocity"]))
    found: dict[int, Response | None] = {}
    for name, shift, alike in sorted(matches, key=lambda match: (-len(match[2]), abs(match[1]))):
        rivals = sum(other[1] == 0 and set(alike) <= set(other[2]) for other in matches)
        if found.keys().isdisjoint(alike):
            found |= {at: Response(name, at) if shift == 0 and rivals == 1 and spans[at] else None for at in alike}
    return found


def _with_wraps(action: Feature) -> Feature:
    """Add the angles and axis-angles that wrapped, which shows as a recorded change of a whole turn in one step."""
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


def with_recovered_profile(
    spec: Spec, scalings: Scalings, anchors: list[tuple[str, int, int]], training: Mapping[str, Any], *, planar: bool
) -> Spec:
    """Add ranges and roles to a `spec` of format 1, which already names its rotations.

    If actions are relative, their origin is one of `anchors`: (feature, start, stop). A `planar` policy moves a 2-D
    point.
    """
    action, seen = spec.action, dict(spec.observations)
    ranges = {name: _range(seen[name], scalings, f"observer.scalers.{at}", 1) for at, name in enumerate(spec.vectors)}
    own = _range(action, scalings, "action_scaler", OFFSET_SPREADS if anchors else 1)
    roles = [_NAMED.get(each) for each in hints(action.names, spec.action_size)]
    positions: list[int] = []
    if planar and spec.action_low and spec.action_high:
        own, positions, name = np.array([spec.action_low, spec.action_high]), [0, 1], spec.vectors[0]
        if ranges[name] is None:  # The point and, without a camera, the body's pose.
            ranges[name] = np.hstack([own, own, np.array([[0], [2 * np.pi]])])[:, : seen[name].shape[0]]
    elif anchors:
        size = anchors[0][2] - anchors[0][1]
        origins = [each[:, start:stop] for name, start, stop in anchors if (each := ranges.get(name)) is not None]
        if own is not None and len(origins) == len(anchors):
            own[:, :size] += [np.min(origins, (0, 1)), np.max(origins, (0, 1))]
        else:
            own = None
        if not any(hint(name) == "velocity" for name, _, _ in anchors):
            positions = [*range(size), *(at for each in action.rotations for at in range(len(roles))[each.entries])]
    elif own is not None and any(_same_places(own, each) for each in ranges.values() if each is not None):
        positions = list(range(spec.action_size))
    known: list[Role | None] = [role or ("position" if at in positions else None) for at, role in enumerate(roles)]
    action = replace(action, roles=tuple(known))
    if _settings(training).get("init") and not planar:  # Fine-tuning kept the scaling of other data.
        return made_safe(replace(spec, action=action), positions)
    seen |= {name: _with_range(seen[name], each) for name, each in ranges.items()}
    return made_safe(replace(spec, observations=seen, action=_with_range(action, own)), positions)


def described_export(spec: Spec, graph: bytes, about: Mapping[str, Any]) -> Spec:
    """Recover the profile of a format-1 ONNX export, from the scaling in its `graph` and its training flags."""
    settings = _settings(training := about.get("training", {}))
    features = {**spec.observations, "action": spec.action}
    shapes = {name: each.shape for name, each in features.items()}

    def span(text: str) -> tuple[str, int, int]:
        selection = select(text, shapes, "The policy")
        start = selection.parts[0].entries.start or 0
        return selection.parts[0].key, start, start + selection.shape[0]

    for text, _, kind in (word.rpartition("=") for word in settings.get("rotations", ())):
        name, start, _ = span(text)
        features[name] = replace(features[name], rotations=(*features[name].rotations, Rotation(start, kind)))
    spec = replace(spec, observations={name: features[name] for name in spec.observations}, action=features["action"])
    anchors = []
    if settings.get("relative_to"):
        anchors = [span(settings["relative_to"])]
    elif b"network.action_scaler.offset_mask" in graph:
        anchors = [(name, 0, spec.action_size) for name in spec.vectors if shapes[name][0] >= spec.action_size]
    # The flags of fine-tuning do not say which entries the first run made offsets.
    scalings, anchors = ({}, []) if settings.get("init") else (_scalings(graph), anchors)
    return with_recovered_profile(spec, scalings, anchors, training, planar=about.get("goal") is not None)


def with_decoded_quaternions(spec: Spec, chunks: np.ndarray) -> Spec:
    """`spec` with the quaternions found in predicted `chunks`: four entries of length one, with w at least 0."""
    actions, found = chunks.reshape(-1, spec.action_size), list[Rotation]()
    for start in range(spec.action_size - 3):
        four = actions[:, start : start + 4]
        if np.abs(np.linalg.norm(four, axis=1) - 1).max() < 1e-5 and not (found and start < found[-1].entries.stop):
            found.append(Rotation(start, "xyzw" if four[:, 3].min() >= 0 else "wxyz"))
    return replace(spec, action=replace(spec.action, rotations=tuple(found)))


def _settings(training: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings of the original imitation-learning run, before any RL fine-tuning."""
    return _settings(training["started_from"]) if "started_from" in training else training.get("settings") or {}


def _scalings(graph: bytes) -> Scalings:
    """Read the scaling tensors without an ONNX parser, which a robot lacks. Each follows its name, "J" and a length."""
    found = {}
    for match in _TENSOR.finditer(graph):
        length = sum((byte & 127) << (7 * at) for at, byte in enumerate(match[2]))
        found[match[1].decode()] = np.frombuffer(graph, "<f4", length // 4, match.end())
    return found


def _range(feature: Feature, scalings: Scalings, scaler: str, spreads: float) -> np.ndarray | None:
    """Recover a feature's low and high, (2, size), from its scaling. A rotation, scaled as 6-D, gets its full range."""
    centre, half = (scalings.get(f"{scaler}.{part}") for part in ("centre", "half_range"))
    if centre is None or half is None:
        return None
    ends = np.array([centre - spreads * half, centre + spreads * half], float)
    for each in sorted(feature.rotations, key=lambda each: each.start):
        widest = np.full((2, each.entries.stop - each.start), np.pi if each.kind == "axis-angle" else 1) * [[-1], [1]]
        ends = np.hstack([ends[:, : each.start], widest, ends[:, each.start + 6 :]])
    return ends if ends.shape[1] == feature.shape[0] else None


def _same_places(action: np.ndarray, observed: np.ndarray) -> bool:
    """Whether the action's ranges match the first observed entries', and are not velocities (which span zero)."""
    low, high = action
    if observed.shape[1] < len(low):
        return False
    alike = np.abs(action - observed[:, : len(low)]) < 0.25 * (high - low)
    return bool(alike.all() and (low * high > 0).mean() >= 0.5)


def _with_range(feature: Feature, ends: np.ndarray | None) -> Feature:
    return feature if ends is None else replace(feature, low=tuple(ends[0].tolist()), high=tuple(ends[1].tolist()))
