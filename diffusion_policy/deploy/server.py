"""A policy server that speaks the openpi protocol."""

import asyncio
import hmac
import ipaddress
import logging
import math
import os
import secrets
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import numpy as np

from diffusion_policy.deploy.clients import Client, Service
from diffusion_policy.deploy.requests import KeyMap, Responder
from diffusion_policy.errors import NonFiniteError, ObservationError, SettingsError, require
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.observations import blank_history
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import FRAMES, Spec
from diffusion_policy.tasks.loading import Source, load

log = logging.getLogger(__name__)

MAX_CLIENTS = 64
QUICK_S = 0.01
"""A policy that predicts in fewer seconds runs in the listening thread, as switching threads costs about as much."""
MIN_MESSAGE_BYTES = 4 * 2**20
CLOUD_MESSAGE_BYTES = 32 * 2**20
"""The message limit for point clouds, since a client may send a point for every pixel."""
FRAME_MESSAGE_BYTES = 1080 * 1920 * 3
"""The bytes allowed for each frame in a message, since a camera may run at a higher resolution than was recorded."""

require("msgpack", "serve")  # Say that it is missing now, and not at the first request.
websockets = require("websockets.asyncio.server", "serve")
exceptions = require("websockets.exceptions", "serve")


def _request_bytes(spec: Spec, image_bytes: int, vector_bytes: int) -> int:
    """The size of one request, at `image_bytes` for each number of an image and `vector_bytes` for any other."""
    return wire.ENVELOPE_BYTES + spec.obs_horizon * sum(
        (image_bytes if each.kind == "image" else vector_bytes) * math.prod(each.shape)
        for each in spec.observations.values()
    )


def _is_loopback(host: str) -> bool:
    """Whether `host` is a loopback address or localhost. Any other name may be reachable from the network."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class PolicyServer:
    """Serves a policy over a WebSocket, in its own thread, from construction until `close`, one request at a time.

    With port 0 the system picks a free one, which `url` then shows. `api_key` is by default DIFFUSION_POLICY_API_KEY.
    Beyond loopback there is always a key: if none is given, one is made and printed, and `api_key` holds it.
    Messages may by default take 4 MB, or what one request with float32 images or with frames of 1080 x 1920 needs.

    `keys` maps each of the policy's features to its key in a client's request, and `default_prompt` is the instruction
    for a request without one. The options from `speed` on are those of a `Controller`, and hold for every client.
    """

    def __init__(
        self,
        policy: Policy | Source,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        api_key: str | None = None,
        max_message_mb: float | None = None,
        keys: Mapping[str, str] | None = None,
        default_prompt: str | None = None,
        speed: float = 1.0,
        control_hz: float | None = None,
        action_horizon: int | None = None,
        ease_in: bool = False,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        if not 0 <= port < 2**16 or not host:
            raise SettingsError(f"Cannot listen on {host!r}, port {port}. Give a host, and a port from 0 to 65535.")
        given = wire.checked_key(os.environ.get(wire.KEY_VARIABLE) if api_key is None else api_key)
        self.api_key = given or (None if _is_loopback(host) else secrets.token_hex(16))
        self._policy: Policy = load(policy) if isinstance(policy, str | os.PathLike) else policy
        spec = self._policy.spec
        self._max_bytes = max(
            CLOUD_MESSAGE_BYTES if spec.of_kind("points") else MIN_MESSAGE_BYTES,
            _request_bytes(spec, 4, 8),
            _request_bytes(spec, 0, 8) + spec.obs_horizon * len(spec.of_kind(*FRAMES)) * FRAME_MESSAGE_BYTES,
        )
        if max_message_mb is not None:
            if not (least := _request_bytes(spec, 1, 4) / 2**20) <= max_message_mb <= 1024:
                raise SettingsError(f"--max-message-mb is {max_message_mb:g}. Use {least + 0.005:.2f} to 1024.")
            self._max_bytes = int(max_message_mb * 2**20)
        key_map = KeyMap(self._policy, keys, default_prompt)
        self._service = Service(
            self._policy,
            speed=speed,
            control_hz=control_hz,
            action_horizon=action_horizon,
            ease_in=ease_in,
            record=record,
        )
        self._responder = Responder(self._policy, self._service, key_map)
        self._metadata, self._clients = self._responder.metadata(self._max_bytes), 0
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="policy")
        self._quick = self._worker.submit(self._warm_up).result() < QUICK_S
        listening: Future[str] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._listen(host, port, listening)), daemon=True)
        self._thread.start()
        if error := listening.exception():
            self._service.close()
            raise error
        self.url = listening.result()
        if self.api_key != given:  # Not logged: it has to be seen, and to stay out of log files.
            advice = "Set that here too, to keep it when the server restarts."
            print(f"Clients need this key: {wire.KEY_VARIABLE}={self.api_key}\n{advice}", file=sys.stderr, flush=True)

    def wait(self) -> None:
        """Block until another thread closes the server, or until Ctrl-C."""
        while self._thread.is_alive():
            self._thread.join(1)

    def mark(self, success: bool) -> None:
        """Record whether the running trial, or else the one that ended last, succeeded."""
        if not self._service.recorder:
            raise SettingsError("This server records no trials, so none can be marked. Give it record=FOLDER.")
        self._service.recorder.mark(success)

    def close(self) -> None:
        with suppress(RuntimeError):  # It is already closed.
            self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._worker.shutdown()
        self._service.close()

    def __enter__(self) -> "PolicyServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _warm_up(self) -> float:
        """Run warm-up predictions, so that no robot waits for tracing, and return the last one's time in seconds."""
        spec = self._policy.spec
        history = blank_history(spec)
        delayed: dict[str, Any] = {"committed": np.ones((1, 1, spec.action_size))}
        for options in [*[delayed] * bool(spec.prefix_steps), {}, {}]:
            began = time.perf_counter()
            with suppress(NonFiniteError, ObservationError):
                self._policy.predict(history, seed=0, **options)
        return time.perf_counter() - began

    async def _listen(self, host: str, port: int, listening: Future[str]) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        quiet = logging.Logger("websockets", logging.CRITICAL)  # It would print a traceback for each stray connection.
        options = {"compression": None, "max_size": self._max_bytes, "max_queue": 1, "close_timeout": 2}
        try:
            server = await websockets.serve(
                self._serve_client, host, port, process_request=self._admit, logger=quiet, **options
            )
        except (OSError, UnicodeError) as error:
            problem = f"Cannot listen on {host}, port {port} ({error}). Choose another --port, or check --host."
            listening.set_exception(SettingsError(problem))
            return
        listening.set_result(f"ws://{f'[{host}]' if ':' in host else host}:{server.sockets[0].getsockname()[1]}")
        async with server:
            await self._stop.wait()

    def _admit(self, connection: Any, request: Any) -> Any:
        """Answer the HTTP handshake with a health check or a refusal, or return None to let the client in."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if "Origin" in request.headers:  # Any page in a browser could otherwise reach a server on loopback.
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages may not connect. Send no Origin header.\n")
        sent = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self.api_key and not hmac.compare_digest(sent, f"Api-Key {self.api_key}".encode()):
            remedy = f"Pass api_key, or set {wire.KEY_VARIABLE}."
            return connection.respond(HTTPStatus.UNAUTHORIZED, f"The API key is missing or wrong. {remedy}\n")
        if self._clients >= MAX_CLIENTS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{MAX_CLIENTS} clients are in. Try later.\n")
        return None

    async def _serve_client(self, connection: Any) -> None:
        self._clients += 1
        client = Client(self._service)
        try:
            await connection.send(self._metadata)
            while True:
                await connection.send(await self._answer(await connection.recv(), client))
                await asyncio.sleep(0)  # A client that sends ahead must not keep the others waiting.
        except exceptions.ConnectionClosed as closed:
            log.debug("A client is gone: %s", closed)
        finally:
            self._clients -= 1
            client.end_episode()

    async def _answer(self, data: bytes | str, client: Client) -> bytes | str:
        if self._quick:
            return self._responder.answer(data, client)
        return await self._loop.run_in_executor(self._worker, self._responder.answer, data, client)
