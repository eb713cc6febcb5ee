"""Establishing that a robot will move no faster and no further than it did in the demonstrations."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from diffusion_policy.errors import SettingsError
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

RATE_TOLERANCE = 0.02


def pace_for_loop(spec: Spec, commanded: Sequence[str], fps: float, speed: float = 1.0) -> dict[str, float]:
    """The options of a controller that is called at `fps`, and is to move at no more than `speed`.

    `commanded` are the robot's names for the entries of the policy's action.
    """
    if spec.control_hz is None:
        log.warning("The rate of the demonstrations is not known. Make sure that it is the %g of --fps.", fps)
        return {}
    if abs((ratio := fps / spec.control_hz) - 1) <= RATE_TOLERANCE:
        return {"control_hz": spec.control_hz}
    rates = f"The demonstrations ran at {spec.control_hz:g} Hz, and --fps is {fps:g}"
    remedy = f"Pass --fps={spec.control_hz:g}."
    roles = spec.action.roles or (None,) * spec.action_size
    speeds = [name for name, role in zip(commanded, roles, strict=True) if role == "velocity" or name.endswith(".vel")]
    # Only entries whose roles are known can be interpolated or scaled.
    known = None not in roles and len(speeds) == roles.count("velocity")
    if ratio > 1 and not known:
        raise SettingsError(f"{rates}, so the robot would move too fast. {remedy}")
    if speeds and not known:
        raise SettingsError(f"{rates}, so each command for {speeds[0]!r} would last longer and overshoot. {remedy}")
    if ratio < speed:
        log.warning("%s, so the robot will move more slowly.", rates)
    return {"control_hz": fps, "speed": min(speed, ratio)} if known else {"control_hz": spec.control_hz}


def require_step_guard(spec: Spec, controller_options: Mapping[str, Any]) -> None:
    """A policy that was imported without its data, or stored in format 1, does not know how fast its robot may move."""
    if not (spec.action.change or controller_options.get("max_step") or controller_options.get("limits") is False):
        raise SettingsError(
            "This policy does not know how far a joint may move in one step, so nothing would stop a jump. Import it "
            "with --data, fine-tune it with train --init, or give the largest step in the robot's units: "
            """--policy.controller='{"max_step": N}'"""
        )
