"""Answering a policy server's requests: finding the features in one, guarding the plan, and packing the reply."""

import json
import logging
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from diffusion_policy.deploy.clients import Client, Service
from diffusion_policy.errors import MessageError, ObservationError, SettingsError, UserError
from diffusion_policy.runtime import predictor as served
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.alarm.detector import OutOfDistributionDetector, followed_note
from diffusion_policy.runtime.guards import check_units
from diffusion_policy.runtime.instructions import fault_of
from diffusion_policy.runtime.observations import Arrays, conform, instruction_in, is_one_step
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.runtime.selection import select
from diffusion_policy.spec import SENSORS, Spec

log = logging.getLogger(__name__)


MAX_BATCH = 64
MAX_LISTED_KEYS = 30


class KeyMap:
    """Finds a policy's features in the request of a client that has other names for them.

    `keys` maps a feature to its key in a request. Vectors may be sliced and joined, as in `arm+gripper[0]`. The keys of
    nested maps are joined by slashes: ALOHA's client sends `images/cam_high`.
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
            instructions.embed(np.array([default_prompt]))  # Raises now, and not at the first request.

    def numbers(self, name: str, request: dict[str, Any]) -> Any:
        """Read the feature `name` from `request`. A raw request (`RemotePolicy`'s) may use `name` despite `keys`."""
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
            if key in text and isinstance(value, dict | int | float)  # A dict is a packed array.
        }
        shapes = {key: each.shape[-1:] for key, each in arrays.items()}
        try:
            return select(text, shapes, "The request").take(arrays.__getitem__)
        except ValueError as error:
            raise self._missing(name, text, request) from error

    def instruction(self, name: str, request: dict[str, Any]) -> Any:
        text = dict(_flattened(request)).get(self._keys[name]) if name in self._keys else None
        text = wire.as_text(name, instruction_in(request, name) if text is None else text)
        blank = text is None or (isinstance(text, str | bytes) and not text.strip())
        return self._prompt if blank and self._prompt else text

    def _missing(self, name: str, text: str, request: dict[str, Any]) -> ObservationError:
        offered = [key[:80] for key, _ in _flattened(request) if not key.startswith("_")][:MAX_LISTED_KEYS]
        draft = self._keys | {each: "KEY" for each in self._spec.observations if each == name}
        return ObservationError(
            f"The request has no {text!r}, only {offered}. The policy needs {list(self._spec.observations)}. Send "
            f"those, or serve with --keys {shlex.quote(json.dumps(draft))}"
        )


def _flattened(request: dict[Any, Any], prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield the values of nested maps under slash-joined keys. A packed array, whose keys are bytes, stays whole."""
    for key, value in request.items():
        if not isinstance(key, str):
            continue
        if depth and isinstance(value, dict) and any(isinstance(each, str) for each in value):
            yield from _flattened(value, f"{prefix}{key}/", depth - 1)
        else:
            yield prefix + key, value


class Responder:
    """Answers the requests of all the clients of one server."""

    def __init__(self, policy: Policy, service: Service | None = None, keys: KeyMap | None = None) -> None:
        self._policy, self._keys, self.service = policy, keys or KeyMap(policy), service or Service(policy)
        self._history_checked = False

    def metadata(self, max_message_bytes: int) -> bytes:
        facts, service = about(self._policy), self.service
        # Only what a report needs is sent about the training, because the rest names the owner's data.
        training = {key: value for key, value in facts.get("training", {}).items() if key in ("method", "minutes")}
        return wire.pack(
            {
                "protocol_version": wire.PROTOCOL_VERSION,
                "spec": self._policy.spec.to_plain(),
                "about": facts | {"training": training, served.KEY: asdict(service.served)},
                "chunk_length": service.pace.calls(service.horizon),
                "max_batch": MAX_BATCH,
                "max_message_bytes": max_message_bytes,
            }
        )

    def answer(self, data: bytes | str, client: Client | None = None) -> bytes | str:
        """Answer one request with a packed reply or, as the protocol has it, with an error as text."""
        client = client or Client(self.service)
        try:
            request = wire.unpack(data)
            if wire.TRIAL in request:
                client.store(request[wire.TRIAL])
                return wire.pack({"recorded": True})
            client.begin_request()  # Even a request that is refused keeps the episode going.
            return wire.pack(self._reply(request, client))
        except UserError as error:
            client.record_refusal(str(error)[:2000])
            return str(error)[:2000]
        except Exception as error:  # One request must not end the server, and its details are not for the client.
            log.exception("The policy failed on a request: %r", error)
            return "The policy failed on this request. The server's log has the cause."

    def _reply(self, request: dict[str, Any], client: Client) -> dict[str, Any]:
        policy, spec = self._policy, self._policy.spec
        keys = wire.SEED, wire.FULL, wire.BATCH, wire.RAW
        seed, full, batch, raw = (wire.as_numbers(key, request.get(key)) for key in keys)
        if batch is not None and (type(batch) is not int or not 1 <= batch <= MAX_BATCH):
            raise MessageError(
                f"{wire.BATCH} is the number of rows in a request. Use 1 to {MAX_BATCH}, or leave it out."
            )
        if not isinstance(full, bool | None):
            raise MessageError(f"{wire.FULL} says whether to send the whole prediction. Use true or false.")
        if not isinstance(raw, bool | None):
            raise MessageError(f"{wire.RAW} says whether to leave the guards to the client. Use true or false.")
        history, single = self._history(request, () if batch is None else (batch,))
        options: dict[str, Any] = {"seed": seed, "full": True} if full else {"seed": seed}
        if (committed := wire.as_numbers(wire.COMMITTED, request.get(wire.COMMITTED))) is not None:
            options["committed"] = [committed] if batch is None else committed
        reply = {}
        if spec.memory_size:
            memory = wire.as_numbers(wire.MEMORY, request.get(wire.MEMORY))
            if not isinstance(memory, np.ndarray):
                raise MessageError(
                    f"This policy is recurrent. Send {wire.MEMORY}: {spec.memory_size} zeros at an episode's start, "
                    "and then the `memory` of the last reply."
                )
            reply["memory"] = options["memory"] = np.array(memory[None] if batch is None else memory, np.float32)
        if raw:
            reply["actions"], notes = policy.predict(history, **options), dict[str, str]()
        else:  # openpi's client has no `Controller`, so the server applies the safety guards.
            reply["actions"], notes = self._guarded(history, options, client)
        if single and not self._history_checked:
            self._history_checked = True
            _warn_if_motion_matters(policy, history, single)
        notes |= _instruction_warning(policy, history)
        return {key: each[0] if batch is None else each for key, each in reply.items()} | notes

    def _history(self, request: dict[str, Any], rows: tuple[int, ...]) -> tuple[Arrays, list[str]]:
        """The checked history, and the features of which the request has only the latest step."""
        spec, history, single = self._policy.spec, {}, []
        for name in spec.of_kind("vector", *SENSORS):
            history[name], repeated = _stacked(spec, name, self._keys.numbers(name, request), rows)
            single += [name] * repeated
        history |= {name: self._keys.instruction(name, request) for name in spec.of_kind("text")}
        return conform(spec, history, history=True), single

    def _guarded(self, history: Arrays, options: dict[str, Any], client: Client) -> tuple[np.ndarray, dict[str, str]]:
        """Predict and apply the safety guards. Returns commands (batch, calls, size), and notes for the client."""
        spec, service, limit = self._policy.spec, self.service, self.service.limit
        continued = np.size(options.get("committed", ()))
        steps = spec.full_horizon if "full" in options else service.horizon
        if continued and not service.pace.as_demonstrated:
            raise MessageError(f"This server changes the pace, so it cannot take {wire.COMMITTED}. Leave that out.")
        service.range_check.check(history, f"send {wire.RAW}: true")
        check_units(spec, history, f"send {wire.RAW}: true")
        if eased := client.easing_chunk(history, steps):
            (chunks, start), plans = eased, None
        else:
            plans = self._policy.predict(history, **options)
            start = plans[:, 0] if continued else client.last_target(history, limit(plans[:, 0], None))
            limit.check(plans, start)
            chunks = limit.along(plans[:, :steps], start)
        alarms, cameras = _alarms_in(None if eased else service.detector, history)
        commands = client.commands(chunks, start)
        if len(chunks) == 1:
            client.record(history, None if plans is None else plans[0], chunks[0, 0], commands[0], alarms)
        notes = {"alarm": list(alarms), "camera": cameras}
        return commands, {key: " ".join(texts) for key, texts in notes.items() if texts}


def _alarms_in(detector: OutOfDistributionDetector | None, history: Arrays) -> tuple[dict[str, str], list[str]]:
    """Map each out-of-distribution alarm's message to its cause, and list notes on compensated camera moves.

    Alarms that depend on earlier timesteps of the episode need a `Controller`, and are not raised here.
    """
    rows = zip(*(each[:, -1] for each in history.values()), strict=True)
    surveys = [detector.survey(dict(zip(history, row, strict=True))) for row in rows] if detector else []
    notes = dict.fromkeys(followed_note(name, move) for _, moves in surveys for name, move in moves.items())
    return {message: cause for findings, _ in surveys for cause, message in findings}, list(notes)


def _warn_if_motion_matters(policy: Policy, history: Arrays, single: list[str]) -> None:
    """Warn if the policy uses older timesteps of the features in `single`, of which a client sent only the latest.

    Many policies read only the latest timestep, so this is tested by perturbing the older ones.
    """
    spec, history = policy.spec, {name: each[:1] for name, each in history.items()}
    changed = {name: history[name].copy() for name in single}
    for name, values in changed.items():
        values[:, :-1] = 255 - values[:, :-1] if name in spec.images else 1.1 * values[:, :-1] + 0.01
    if not np.array_equal(policy.predict(history, seed=0), policy.predict(history | changed, seed=0)):
        log.warning(
            "A client sends one observation, so the policy sees no motion, and may do worse. Have it stack the last "
            "%d, or train with --obs-horizon 1.",
            spec.obs_horizon,
        )


def _stacked(spec: Spec, name: str, values: Any, rows: tuple[int, ...]) -> tuple[np.ndarray, bool]:
    """One feature's history, (batch, obs_horizon, ...), and whether a single step had to be repeated to fill it."""
    feature = spec.observations[name]
    if not isinstance(values, np.ndarray):
        raise ObservationError(f"{name!r} is a {type(values).__name__}. Send a NumPy array.")

    def has_axes(*leading: int) -> bool:
        return values.shape[: len(leading)] == leading and is_one_step(feature, values.shape[len(leading) :])

    if single := not has_axes(*rows, spec.obs_horizon):
        if not has_axes(*rows):
            raise ObservationError(
                f"{name!r} has shape {values.shape}. The policy needs {(*rows, spec.obs_horizon, *feature.shape)}: the "
                f"last {spec.obs_horizon} observations, stacked with the oldest first. Or send only the latest."
            )
        values = np.stack([values] * spec.obs_horizon, len(rows))  # It fills the history, as at an episode's start.
    return values if rows else values[None], single and spec.obs_horizon > 1


def _instruction_warning(policy: Policy, history: Arrays) -> dict[str, str]:
    """A note for the reply if the policy does not know the instruction. The client cannot see the server's log."""
    instructions = getattr(policy, "instructions", None)
    texts = [text for name in policy.spec.of_kind("text") for text in history[name][:, -1].tolist()]
    warning = instructions and next(filter(None, map(instructions.warning, texts)), None)
    return {"warning": warning} if warning else {}
