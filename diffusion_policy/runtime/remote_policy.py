"""A policy on the other side of a WebSocket. It needs NumPy, websockets and msgpack."""

import logging
import os
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import MessageError, RemoteError, SettingsError, require
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.observations import conform
from diffusion_policy.runtime.old_formats import made_safe
from diffusion_policy.runtime.policy import LoadedPolicy, checked_chunks, checked_prefix, memory_for
from diffusion_policy.runtime.predictor import Seed, ServerOptions, derived_seed, whole_seeds
from diffusion_policy.runtime.trials.entries import ServerLink
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

MOST_REPLY_BYTES = 2**26

client = require("websockets.sync.client", "serve")
exceptions = require("websockets.exceptions", "serve")


class RemotePolicy(LoadedPolicy):
    """The client of a policy server. It reconnects at the next prediction after a failure, and is thread-safe."""

    def __init__(self, url: str, api_key: str | None = None, timeout_s: float = 30.0) -> None:
        self.url, self._timeout_s = url, timeout_s
        self._key = wire.checked_key(api_key or os.environ.get(wire.KEY_VARIABLE))
        self._lock = threading.Lock()
        self._connection: Any = None
        self._warned = ""
        self._metadata = metadata = self._connect()
        try:
            if metadata["protocol_version"] > wire.PROTOCOL_VERSION:
                raise ValueError("it is a newer release")
            self.spec, self.about = Spec.from_plain(metadata["spec"]), dict(metadata["about"])
            if metadata["protocol_version"] == 1:
                self.spec = made_safe(self.spec)
            self._most_rows, self._most_bytes = int(metadata["max_batch"]), int(metadata["max_message_bytes"])
        except (KeyError, TypeError, ValueError) as error:
            self.close()
            raise RemoteError(
                f"{url} does not describe its policy as this release expects ({error}). Start it with "
                "`diffusion-policy serve`, and upgrade this side if that one is newer."
            ) from error

    def predict(
        self,
        history: Mapping[str, ArrayLike],
        seed: Seed = None,
        *,
        full: bool = False,
        memory: np.ndarray | None = None,
        committed: ArrayLike | None = None,
    ) -> np.ndarray:
        arrays = conform(self.spec, history, history=True)
        batch = len(next(iter(arrays.values())))
        seeds = whole_seeds(seed, batch)
        if self.spec.memory_size:
            arrays[wire.MEMORY] = memory_for(self.spec, batch, memory)
        if committed is not None:
            arrays[wire.COMMITTED] = checked_prefix(self.spec, batch, committed)
        row_bytes = sum(array[:1].nbytes for array in arrays.values()) + 16
        block = min(max((self._most_bytes - wire.ENVELOPE_BYTES) // row_bytes, 1), self._most_rows)
        chunks = np.empty((batch, self.spec.full_horizon, self.spec.action_size), np.float32)
        for start in range(0, batch, block):
            rows = slice(start, start + block)
            request: dict[str, Any] = {name: array[rows] for name, array in arrays.items()}
            request |= {name: arrays[name][rows, -1].tolist() for name in self.spec.of_kind("text")}
            own = seeds[rows] if isinstance(seeds, list) else seeds if seeds is None else derived_seed(seeds, start)
            request |= {wire.BATCH: len(chunks[rows]), wire.SEED: own, wire.FULL: True, wire.RAW: True}
            reply = self.exchange(request)
            if isinstance(warning := reply.get("warning"), str) and warning != self._warned:
                self._warned = warning
                log.warning("%s", _printable(warning))
            self._read(reply, "actions", chunks[rows])
            if self.spec.memory_size:
                self._read(reply, "memory", arrays[wire.MEMORY][rows])
        return checked_chunks(self.spec, chunks, full=full)

    def link_for_trials(self) -> ServerLink:
        return ServerLink(RemotePolicy(self.url, self._key, self._timeout_s))

    def _read(self, reply: dict[str, Any], key: str, into: np.ndarray) -> None:
        values = wire.as_numbers(key, reply.get(key))
        if not isinstance(values, np.ndarray) or values.shape != into.shape:
            raise RemoteError(f"{self.url} answered without the {key} that its spec promises. Check the server.")
        into[:] = values

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _connect(self) -> dict[str, Any]:
        headers = {"Authorization": f"Api-Key {self._key}"} if self._key else None
        options = {"compression": None, "proxy": None, "max_size": MOST_REPLY_BYTES, "close_timeout": 1}
        try:
            self._connection = client.connect(
                self.url, additional_headers=headers, open_timeout=self._timeout_s, **options
            ).__enter__()
            return wire.unpack(self._connection.recv(self._timeout_s))
        except exceptions.InvalidStatus as error:
            reason = _printable(bytes(error.response.body or b"").decode(errors="replace"))
            raise RemoteError(f"{self.url} refused with HTTP {error.response.status_code}. {reason}") from error
        except (OSError, ValueError, exceptions.WebSocketException) as error:
            self.close()
            if isinstance(error, exceptions.InvalidURI):
                raise SettingsError(f"{self.url!r} is not a server's address. Write ws://HOST:PORT.") from error
            raise RemoteError(
                f"No policy answers at {self.url} ({error}). Check the address, and that `diffusion-policy serve` runs."
            ) from error

    def _send(self, data: bytes) -> None:
        """Send with a timeout. The library has none, and blocks for good if the other side stops reading."""
        link = self._connection.socket

        def cut_off() -> None:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(self._timeout_s, cut_off)
        timer.start()
        try:
            self._connection.send(data)
        finally:
            timer.cancel()

    def _reconnect(self) -> None:
        metadata = self._connect()
        if metadata.get("spec") != self._metadata["spec"]:
            change = "a policy with another spec"
        elif ServerOptions.of(metadata.get("about", {})) != ServerOptions.of(self.about):
            change = "its policy with another speed or other options"
        else:
            return
        self.close()
        raise RemoteError(f"{self.url} now serves {change}. Load it again.")

    def exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        """Send one message, and return the reply."""
        with self._lock:
            if self._connection is None:
                self._reconnect()
            try:
                self._send(wire.pack(request))
                reply = self._connection.recv(self._timeout_s)
            except BaseException as error:
                self.close()  # A reply that came after all would be taken for the next request's.
                if not isinstance(error, OSError | exceptions.WebSocketException):
                    raise
                cause = f"no reply in {self._timeout_s:g} s" if isinstance(error, TimeoutError) else error
                raise RemoteError(f"Lost {self.url} ({cause}). Check the server and the network.") from error
        if isinstance(reply, str):
            raise RemoteError(f"{self.url} refused the request. {_printable(reply)}")
        try:
            return wire.unpack(reply)
        except MessageError as error:
            raise RemoteError(f"{self.url} sent a reply that cannot be read. Check the server.") from error


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:2000]).strip()
