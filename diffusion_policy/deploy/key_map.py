"""Finding a policy's features in the request of a client that has other names for them."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from diffusion_policy.errors import ObservationError, SettingsError
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.observations import instruction_in
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.runtime.senses.instructions import fault_of
from diffusion_policy.selection import select

MOST_LISTED = 30


class KeyMap:
    """`keys` has, for a feature, its key in a request. Vectors may be sliced and joined, as in `arm+gripper[0]`.

    The keys of nested maps are joined by slashes: ALOHA's client sends `images/cam_high`.
    """

    def __init__(
        self, policy: Policy, keys: Mapping[str, str] | None = None, default_prompt: str | None = None
    ) -> None:
        self._spec, self._keys, self._prompt = policy.spec, dict(keys or {}), default_prompt
        for name, key in self._keys.items():
            if name not in self._spec.observations or not (isinstance(key, str) and key):
                raise SettingsError(
                    f"--keys maps {name!r} to {key!r}. Map each of the policy's features to the client's key for it. "
                    f"The features are {', '.join(self._spec.observations)}."
                )
        if default_prompt is None:
            return
        if not self._spec.of_kind("text"):
            raise SettingsError("This policy takes no instruction, and ignores any prompt. Leave out --default-prompt.")
        if fault := fault_of(default_prompt):
            raise SettingsError(f"--default-prompt {fault}. Give a short instruction.")
        if instructions := getattr(policy, "instructions", None):
            instructions.embed(np.array([default_prompt]))  # Any refusal comes now, and not with the first request.

    def numbers(self, name: str, request: dict[str, Any]) -> Any:
        """A request that has the policy's own name needs no map, so our clients work with any."""
        if name not in self._keys or (name in request and request.get(wire.RAW) is True):
            if name in request:
                return wire.as_numbers(name, request[name])
            raise self._missing(name, name, request)
        text, offered = self._keys[name], dict(_flattened(request))
        if text in offered:
            return wire.as_numbers(text, offered[text])
        arrays = {
            key: np.atleast_1d(wire.as_numbers(key, value))
            for key, value in offered.items()
            if key in text and _is_numeric(value)
        }
        try:
            return select(text, {key: each.shape[-1:] for key, each in arrays.items()}, "The request").take(
                arrays.__getitem__
            )
        except ValueError as error:
            raise self._missing(name, text, request) from error

    def instruction(self, name: str, request: dict[str, Any]) -> Any:
        told = dict(_flattened(request)).get(self._keys[name]) if name in self._keys else None
        told = wire.as_text(name, instruction_in(request, name) if told is None else told)
        blank = told is None or (isinstance(told, str | bytes) and not told.strip())
        return self._prompt if blank and self._prompt else told

    def _missing(self, name: str, text: str, request: dict[str, Any]) -> ObservationError:
        offered = [key[:80] for key, _ in _flattened(request) if not key.startswith("_")][:MOST_LISTED]
        draft = self._keys | {each: "KEY" for each in self._spec.observations if each == name}
        return ObservationError(
            f"The request has no {text!r}, only {offered}. The policy needs {list(self._spec.observations)}. Send "
            f"those, or serve with --keys {shlex.quote(json.dumps(draft))}"
        )


def _flattened(request: dict[Any, Any], prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """A packed array is a map too, but its keys are bytes."""
    for key, value in request.items():
        if not isinstance(key, str):
            continue
        if depth and isinstance(value, dict) and any(isinstance(each, str) for each in value):
            yield from _flattened(value, f"{prefix}{key}/", depth - 1)
        else:
            yield prefix + key, value


def _is_numeric(value: Any) -> bool:
    return isinstance(value, dict | int | float)
