"""Which of a robot's numbers are rotations, and which observation its actions are offsets from."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from diffusion_policy.actions.gripper_frame import GripperFrameConfig
from diffusion_policy.actions.offsets import OffsetsConfig
from diffusion_policy.datasets.columns.roles import umi_grippers
from diffusion_policy.errors import SettingsError
from diffusion_policy.selection import select
from diffusion_policy.spec import ROTATION_SIZES, Rotation, Spec

log = logging.getLogger(__name__)

TRACKING = 0.6
"""An action tracks an observation if, in each dimension, their difference varies less than this share of the action."""


def with_rotations(words: tuple[str, ...], spec: Spec) -> Spec:
    """Each word is like `action[3:7]=xyzw` or `eef_quat=wxyz`."""
    features = {name: spec.observations[name] for name in spec.vectors} | {"action": spec.action}
    covered: set[tuple[str, int]] = set()
    for word in words:
        text, _, kind = word.rpartition("=")
        if kind not in ROTATION_SIZES:
            raise SettingsError(
                f"Cannot read the rotation {word!r}. Write it like 'action[3:7]=xyzw', with one of "
                f"{', '.join(ROTATION_SIZES)}."
            )
        selection = select(text, {name: feature.shape for name, feature in features.items()}, "The policy")
        part, size = selection.parts[0], ROTATION_SIZES[kind]
        start = part.entries.start or 0
        entries = {(part.key, index) for index in range(start, start + size)}
        if len(selection.parts) > 1 or selection.shape != (size,) or entries & covered:
            raise SettingsError(f"{word!r} must name {size} consecutive numbers that are in no other rotation.")
        covered |= entries
        rotations = (*features[part.key].rotations, Rotation(start, kind))  # type: ignore[arg-type]
        features[part.key] = replace(features[part.key], rotations=rotations)
    return replace(spec, action=features.pop("action"), observations=spec.observations | features)


def named_offsets(text: str | None, spec: Spec) -> OffsetsConfig | None:
    if text is None:
        return None
    selection = select(text, {name: spec.observations[name].shape for name in spec.vectors}, "The policy")
    if len(selection.parts) > 1 or selection.shape[0] > spec.action_size:
        raise SettingsError(f"--relative-to must be one observation or slice, of at most {spec.action_size} numbers.")
    start = selection.parts[0].entries.start or 0
    return OffsetsConfig(feature=selection.parts[0].key, start=start, stop=start + selection.shape[0])


def gripper_frame(
    spec: Spec, vectors: Mapping[str, np.ndarray], actions: np.ndarray
) -> tuple[Spec, GripperFrameConfig | None]:
    """For UMI's observations, if the action is each gripper's target pose and width. The spec gets those rotations."""
    grippers = umi_grippers({name: values.shape[1:] for name, values in vectors.items()})
    if not grippers or spec.action_size not in (6 * len(grippers), 7 * len(grippers)):
        return spec, None
    starts = range(0, spec.action_size, spec.action_size // len(grippers))
    rotations = tuple(Rotation(start + 3, "axis-angle") for start in starts)
    for start, (position, _, _) in zip(starts, grippers, strict=True):
        targets = actions[:, start : start + 3]
        if np.linalg.norm(targets - vectors[position], axis=1).mean() > TRACKING * np.linalg.norm(targets.std(0)):
            return spec, None  # They are steps or speeds.
    if not set(spec.action.rotations) <= set(rotations):
        return spec, None
    log.info("These are UMI's poses, so the policy works in the gripper's frame (unless --no-relative-actions).")
    turns = (Rotation(0, "axis-angle"),)
    observed = {name: replace(spec.observations[name], rotations=turns) for _, name, _ in grippers}
    spec = replace(spec, action=replace(spec.action, rotations=rotations), observations=spec.observations | observed)
    features = tuple(name for gripper in grippers for name in gripper[:2])
    return spec, GripperFrameConfig(features=features, starts=tuple(start + 3 * n for n, start in enumerate(starts)))


def in_any_world(spec: Spec, codecs: Iterable[object]) -> Spec:
    """In a gripper's frame, the poses' recorded range bounds nothing: the robot's origin and axes are its own."""
    frame = next((codec for codec in codecs if isinstance(codec, GripperFrameConfig)), None)
    if frame is None or spec.action.change is None:
        return spec
    change = list(spec.action.change)
    for rotation in spec.action.rotations:  # Each follows its position.
        position = slice(rotation.start - 3, rotation.start)
        change[position] = [max(change[position])] * 3
    poses = {name: replace(spec.observations[name], low=None, high=None) for name in frame.features}
    action = replace(spec.action, low=None, high=None, change=tuple(change))
    return replace(spec, action=action, observations=spec.observations | poses)


def tracked_offsets(
    vectors: Mapping[str, np.ndarray], actions: np.ndarray, *, gaps: bool = False
) -> OffsetsConfig | None:
    """From the vector whose leading numbers the most of the action's follow: all but a gripper, or at least three.

    With `gaps`, a vector of the action's size is followed beyond an entry that does not track, if most of them do.
    """
    size, spread = actions.shape[1], actions.std(0, dtype=np.float64)
    varying = spread > 1e-6 * np.maximum(1, np.abs(actions).max(0))
    candidates = []
    for name, values in vectors.items():
        shared = min(size, values.shape[1])
        misfits = (actions[:, :shared] - values[:, :shared]).std(0, dtype=np.float64) * varying[:shared]
        misfits /= spread[:shared].clip(min=1e-30)
        count = int(np.cumprod(misfits <= TRACKING).sum())
        tracked = np.flatnonzero(misfits <= TRACKING)
        if not (gaps and values.shape[1] == size and len(tracked) > size / 2):
            tracked = tracked[:count]
        if len(tracked) >= min(3, size - 1) and varying[tracked].any():
            candidates.append((-len(tracked), misfits[tracked].max(), name, tracked.tolist()))
    if not candidates:
        return None
    *_, name, entries = min(candidates)
    stop = entries[-1] + 1
    log.info("The action tracks %s[0:%d], so the policy predicts offsets (unless --no-relative-actions).", name, stop)
    return OffsetsConfig(feature=name, start=0, stop=stop, skipped=tuple(sorted(set(range(stop)) - set(entries))))
