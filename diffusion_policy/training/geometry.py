"""Which of a robot's numbers are rotations, and which observation its actions are offsets from."""

import logging
from collections.abc import Mapping

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.features.scene import ROTATION_SIZES, Anchor, Rotation
from diffusion_policy.selection import select
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

TRACKING = 0.6
"""An action tracks an observation if, in each dimension, their difference varies less than this share of the action."""


def find_rotations(words: tuple[str, ...], spec: Spec) -> tuple[Rotation, ...]:
    """Each word is like `action[3:7]=xyzw` or `eef_quat=wxyz`."""
    shapes = {name: spec.observations[name].shape for name in spec.vectors} | {"action": spec.action.shape}
    rotations = []
    covered: set[tuple[str, int]] = set()
    for word in words:
        text, _, kind = word.rpartition("=")
        if kind not in ROTATION_SIZES:
            raise SettingsError(
                f"Cannot read the rotation {word!r}. Write it like 'action[3:7]=xyzw', with one of "
                f"{', '.join(ROTATION_SIZES)}."
            )
        selection = select(text, shapes, "The policy")
        part, size = selection.parts[0], ROTATION_SIZES[kind]
        start = part.entries.start or 0
        entries = {(part.key, index) for index in range(start, start + size)}
        if len(selection.parts) > 1 or selection.shape != (size,) or entries & covered:
            raise SettingsError(f"{word!r} must name {size} consecutive numbers that are in no other rotation.")
        covered |= entries
        rotations.append(Rotation(None if part.key == "action" else part.key, start, kind))  # type: ignore[arg-type]
    return tuple(rotations)


def named_anchor(text: str | None, spec: Spec) -> Anchor | None:
    if text is None:
        return None
    selection = select(text, {name: spec.observations[name].shape for name in spec.vectors}, "The policy")
    if len(selection.parts) > 1 or selection.shape[0] > spec.action_size:
        raise SettingsError(f"--relative-to must be one observation or slice, of at most {spec.action_size} numbers.")
    start = selection.parts[0].entries.start or 0
    return Anchor(selection.parts[0].key, start, start + selection.shape[0])


def tracked_anchor(vectors: Mapping[str, np.ndarray], actions: np.ndarray) -> Anchor | None:
    """The vector whose leading numbers the actions follow most closely, if they follow any."""
    size, spread = actions.shape[1], actions.std(0, dtype=np.float64)
    varying = spread > 1e-6 * np.maximum(1, np.abs(actions).max(0))
    misfits = {
        name: ((actions - values[:, :size]).std(0, dtype=np.float64)[varying] / spread[varying]).max()
        for name, values in vectors.items()
        if values.shape[1] >= size and varying.any()
    }
    if not misfits or misfits[name := min(misfits, key=misfits.__getitem__)] > TRACKING:
        return None
    log.info("The action tracks %s, so the policy predicts offsets from it (unless --no-relative-actions).", name)
    return Anchor(name, 0, size)
