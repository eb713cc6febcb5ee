"""What a policy server says: its metadata, and the answer to one request."""

import logging
from functools import cache
from typing import Any

import numpy as np

from diffusion_policy.errors import MessageError, ObservationError, UserError
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.familiar import Familiar
from diffusion_policy.runtime.limits import Limits
from diffusion_policy.runtime.observations import Arrays, conform, instruction_in, stored_shapes
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.runtime.standing import last_target
from diffusion_policy.runtime.units import check_units
from diffusion_policy.runtime.watch.alarm import Lookout
from diffusion_policy.spec import SENSORS, Spec

log = logging.getLogger(__name__)

MAX_BATCH = 64


def metadata(policy: Policy, max_message_bytes: int) -> bytes:
    facts = about(policy)
    # Of its training, only what a report has to say. The rest names the owner's data.
    training = {key: value for key, value in facts.get("training", {}).items() if key in ("method", "minutes")}
    return wire.pack(
        {
            "protocol_version": wire.PROTOCOL_VERSION,
            "spec": policy.spec.to_plain(),
            "about": facts | {"training": training},
            "max_batch": MAX_BATCH,
            "max_message_bytes": max_message_bytes,
        }
    )


def answer(policy: Policy, data: bytes | str, lookout: Lookout | None = None) -> bytes | str:
    """A packed reply or, as the protocol has it, an error as text."""
    try:
        return wire.pack(_reply(policy, wire.unpack(data), lookout))
    except UserError as error:
        return str(error)[:2000]
    except Exception as error:  # One request must not end the server, and its details are not for the client.
        log.exception("The policy failed on a request: %r", error)
        return "The policy failed on this request. The server's log has the cause."


@cache
def _note_missing_history(obs_horizon: int) -> None:
    if obs_horizon > 1:
        log.warning(
            "A client sends one observation, so the policy sees no motion, and may do worse. Have it stack the last "
            "%d, or train with --obs-horizon 1.",
            obs_horizon,
        )


def _reply(policy: Policy, request: dict[str, Any], lookout: Lookout | None) -> dict[str, Any]:
    spec = policy.spec
    keys = wire.SEED, wire.FULL, wire.BATCH, wire.RAW
    seed, full, batch, raw = (wire.as_numbers(key, request.get(key)) for key in keys)
    if batch is not None and (type(batch) is not int or not 1 <= batch <= MAX_BATCH):
        raise MessageError(f"{wire.BATCH} is the number of rows in a request. Use 1 to {MAX_BATCH}, or leave it out.")
    if not isinstance(full, bool | None):
        raise MessageError(f"{wire.FULL} says whether to send the whole prediction. Use true or false.")
    if not isinstance(raw, bool | None):
        raise MessageError(f"{wire.RAW} says whether to leave the guards to the client. Use true or false.")
    rows = () if batch is None else (batch,)
    history = {name: _stacked(spec, name, request, rows) for name in spec.of_kind("vector", *SENSORS)}
    for name in spec.of_kind("text"):
        history[name] = wire.as_text(name, instruction_in(request, name))
    options: dict[str, Any] = {"full": True} if full else {}
    if (committed := wire.as_numbers(wire.COMMITTED, request.get(wire.COMMITTED))) is not None:
        options["committed"] = [committed] if batch is None else committed
    reply = {}
    if spec.memory_size:
        memory = wire.as_numbers(wire.MEMORY, request.get(wire.MEMORY))
        if not isinstance(memory, np.ndarray):
            raise MessageError(
                f"This policy is recurrent. Send {wire.MEMORY}: {spec.memory_size} zeros at an episode's start, and "
                "then the `memory` of the last reply."
            )
        reply["memory"] = options["memory"] = np.array(memory[None] if batch is None else memory, np.float32)
    history = conform(spec, history, history=True)
    if not raw:  # openpi's client has no controller of ours to guard it.
        Familiar(spec, lookout.usual if lookout else None).check(history, f"send {wire.RAW}: true")
        check_units(spec, history, f"send {wire.RAW}: true")
    chunks = policy.predict(history, seed=seed, **options)
    reply["actions"] = (
        chunks if raw else _guarded(spec, history, chunks, continued=bool(np.size(options.get("committed", ()))))
    )
    notes = _warning(policy, history) | ({} if raw or lookout is None else _alarm(lookout, history))
    return {key: values[0] if batch is None else values for key, values in reply.items()} | notes


def _guarded(spec: Spec, history: Arrays, chunks: np.ndarray, *, continued: bool) -> np.ndarray:
    """A request does not say what was last sent, unless the chunk is `continued` from it, so the state has to tell."""
    limit = Limits(spec)
    start = chunks[:, 0] if continued else last_target(spec, history, limit(chunks[:, 0], None))
    limit.check(chunks, start)
    return limit.along(chunks, start)


def _alarm(lookout: Lookout, history: Arrays) -> dict[str, str]:
    """What one observation can tell. The rest of the alarm needs a controller's memory."""
    steps = (
        dict(zip(history, row, strict=True)) for row in zip(*(each[:, -1] for each in history.values()), strict=True)
    )
    messages = dict.fromkeys(message for step in steps for _, message in lookout.findings(step))
    return {"alarm": " ".join(messages)} if messages else {}


def _stacked(spec: Spec, name: str, request: dict[str, Any], rows: tuple[int, ...]) -> Any:
    """(batch, obs_horizon, ...)."""
    if name not in request:
        raise ObservationError(f"The request has no {name!r}. The policy needs {list(spec.observations)}.")
    feature, values = spec.observations[name], wire.as_numbers(name, request[name])
    if not isinstance(values, np.ndarray):
        raise ObservationError(f"{name!r} is a {type(values).__name__}. Send a NumPy array.")

    def has_axes(*leading: int) -> bool:
        step = values.shape[len(leading) :]
        return values.shape[: len(leading)] == leading and (step in stored_shapes(feature) or feature.takes(step))

    if not has_axes(*rows, spec.obs_horizon):
        if not has_axes(*rows):
            raise ObservationError(
                f"{name!r} has shape {values.shape}. The policy needs {(*rows, spec.obs_horizon, *feature.shape)}: the "
                f"last {spec.obs_horizon} observations, stacked with the oldest first. Or send only the latest."
            )
        values = np.stack([values] * spec.obs_horizon, len(rows))  # It fills the history, as at an episode's start.
        _note_missing_history(spec.obs_horizon)
    return values if rows else values[None]


def _warning(policy: Policy, history: Arrays) -> dict[str, str]:
    """Of an instruction that the policy does not know. Whoever gave it cannot see the server's log."""
    instructions = getattr(policy, "instructions", None)
    texts = [text for name in policy.spec.of_kind("text") for text in history[name][:, -1].tolist()]
    warning = instructions and next(filter(None, map(instructions.warning, texts)), None)
    return {"warning": warning} if warning else {}
