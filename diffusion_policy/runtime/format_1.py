"""Format 1 stored no description of the entries. This recovers what it can from a policy's scaling."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diffusion_policy.runtime.format_2 import made_safe
from diffusion_policy.runtime.names import hint, hints
from diffusion_policy.selection import select
from diffusion_policy.spec import Feature, Role, Rotation, Spec

Scalings = Mapping[str, np.ndarray]
"""By the names that format 1 gives the tensors, such as `action_scaler.centre`."""
OFFSET_SPREADS = 10
"""Offsets were scaled by their standard deviation. At most 1% of any data lies this many of them away."""
_NAMED: dict[str | None, Role] = {
    "position": "position",
    "step": "velocity",
    "velocity": "velocity",
    "gripper": "gripper",
}
_TENSOR = re.compile(rb"network\.([a-z_.0-9]+\.(?:centre|half_range))J([\x80-\xff]*[\x00-\x7f])")


def described(
    spec: Spec, scalings: Scalings, anchors: list[tuple[str, int, int]], training: Mapping[str, Any], *, planar: bool
) -> Spec:
    """`spec` already names its rotations. If actions are offsets, it is from one of `anchors`: (feature, start, stop).

    A `planar` policy moves a point about a scene.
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
    """An export holds its scaling in the graph, and its rotations and anchor only as the flags that trained it."""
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
    return described(spec, scalings, anchors, training, planar=about.get("goal") is not None)


def with_decoded_quaternions(spec: Spec, chunks: np.ndarray) -> Spec:
    """With the quaternions that a graph decodes, which alone give four entries of length one and a w of at least 0."""
    actions, found = chunks.reshape(-1, spec.action_size), list[Rotation]()
    for start in range(spec.action_size - 3):
        four = actions[:, start : start + 4]
        if np.abs(np.linalg.norm(four, axis=1) - 1).max() < 1e-5 and not (found and start < found[-1].entries.stop):
            found.append(Rotation(start, "xyzw" if four[:, 3].min() >= 0 else "wxyz"))
    return replace(spec, action=replace(spec.action, rotations=tuple(found)))


def _settings(training: Mapping[str, Any]) -> Mapping[str, Any]:
    """Those of the imitation, before any practice."""
    return _settings(training["started_from"]) if "started_from" in training else training.get("settings") or {}


def _scalings(graph: bytes) -> Scalings:
    """A robot has no package to parse ONNX with. There, a tensor's name is followed by J, a length and its bytes."""
    found = {}
    for match in _TENSOR.finditer(graph):
        length = sum((byte & 127) << (7 * at) for at, byte in enumerate(match[2]))
        found[match[1].decode()] = np.frombuffer(graph, "<f4", length // 4, match.end())
    return found


def _range(feature: Feature, scalings: Scalings, scaler: str, spreads: float) -> np.ndarray | None:
    """(2, size): low and high. A rotation was scaled as six numbers, and gets the range of any rotation."""
    centre, half = (scalings.get(f"{scaler}.{part}") for part in ("centre", "half_range"))
    if centre is None or half is None:
        return None
    ends = np.array([centre - spreads * half, centre + spreads * half], float)
    for each in sorted(feature.rotations, key=lambda each: each.start):
        widest = np.full((2, each.entries.stop - each.start), np.pi if each.kind == "axis-angle" else 1) * [[-1], [1]]
        ends = np.hstack([ends[:, : each.start], widest, ends[:, each.start + 6 :]])
    return ends if ends.shape[1] == feature.shape[0] else None


def _same_places(action: np.ndarray, observed: np.ndarray) -> bool:
    """Whether the action covers what the leading entries do. Two velocities would too, but those pass through zero."""
    low, high = action
    if observed.shape[1] < len(low):
        return False
    alike = np.abs(action - observed[:, : len(low)]) < 0.25 * (high - low)
    return bool(alike.all() and (low * high > 0).mean() >= 0.5)


def _with_range(feature: Feature, ends: np.ndarray | None) -> Feature:
    return feature if ends is None else replace(feature, low=tuple(ends[0].tolist()), high=tuple(ends[1].tolist()))
