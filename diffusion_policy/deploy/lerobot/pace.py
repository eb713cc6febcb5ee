"""Establishing that a robot will move no faster and no further than it did in the demonstrations."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from diffusion_policy.errors import SettingsError
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

RATE_TOLERANCE = 0.02


def check_rate(spec: Spec, commanded: Sequence[str], fps: float) -> None:
    """`commanded` are the robot's names for the entries of the policy's action."""
    if spec.control_hz is None:
        log.warning("The rate of the demonstrations is not known. Make sure that it is the %g of --fps.", fps)
        return
    if abs(fps / spec.control_hz - 1) <= RATE_TOLERANCE:
        return
    rates = f"The demonstrations ran at {spec.control_hz:g} Hz, and --fps is {fps:g}"
    remedy = f"Pass --fps={spec.control_hz:g}."
    if fps > spec.control_hz:
        raise SettingsError(f"{rates}, so the robot would move too fast. {remedy}")
    roles = zip(commanded, spec.action.roles or [None] * spec.action_size, strict=True)
    if speeds := [name for name, role in roles if role == "velocity" or name.endswith(".vel")]:
        raise SettingsError(f"{rates}, so each command for {speeds[0]!r} would last longer and overshoot. {remedy}")
    log.warning("%s, so the robot will move more slowly.", rates)


def require_step_guard(spec: Spec, controller_options: Mapping[str, Any]) -> None:
    """A policy that was imported without its data, or stored in format 1, does not know how fast its robot may move."""
    if not (spec.action.change or controller_options.get("max_step") or controller_options.get("limits") is False):
        raise SettingsError(
            "This policy does not know how far a joint may move in one step, so nothing would stop a jump. Import it "
            "with --data, fine-tune it with train --init, or give the largest step in the robot's units: "
            """--policy.controller='{"max_step": N}'"""
        )
