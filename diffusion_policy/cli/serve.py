"""`diffusion-policy serve`."""

import signal
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from diffusion_policy.cli.parsing import JsonObject, parse
from diffusion_policy.errors import require_range


@dataclass(frozen=True)
class Options:
    """Serve a policy over a WebSocket, in the protocol of openpi."""

    policy: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="POLICY")]
    """A run folder, a checkpoint folder, an ONNX export or a bundled name."""
    host: str = "127.0.0.1"
    """The address to listen on. The default admits this machine only; 0.0.0.0 admits any that has the key."""
    port: int = 8000
    """With 0, any free one."""
    api_key: str | None = None
    """Clients must send this. Prefer DIFFUSION_POLICY_API_KEY, which other users cannot read in the process list.
    Beyond loopback, one is made and printed if none is given."""
    max_message_mb: float | None = None
    """Refuse larger messages. By default 4, or what one request with float32 or 1080 x 1920 images takes."""
    keys: JsonObject = field(default_factory=dict)
    """Where each feature is in a client's request, as JSON: {"img": "observation/image", "state": "arm+gripper"}."""
    default_prompt: str | None = None
    """The instruction for a request that has none."""
    speed: float = 1.0
    """Move the robot at this share of the demonstrated speed."""
    control_hz: float | None = None
    """The rate of the robot's loop, if it is not that of the demonstrations. Actions are interpolated to it."""
    action_horizon: int | None = None
    """Plan again after this many steps, if that is to be sooner than in training."""
    ease_in: bool = False
    """Begin each episode by leading the robot slowly to the nearest demonstrated start."""
    record: Path | None = None
    """Record each episode as a trial in this folder. Type s or f here to mark the latest as a success or a failure."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    threads: int | None = None
    """CPU threads for a prediction. Small policies are fastest with 1."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "serve", arguments)
    if options.threads is not None:
        require_range("threads", options.threads, 1, 1024)

    from diffusion_policy.deploy.server import PolicyServer
    from diffusion_policy.runtime.trials.marks import mark_from_keyboard
    from diffusion_policy.tasks.loading import load

    policy = load(options.policy, device=options.device, threads=options.threads)
    if options.threads and (torch := sys.modules.get("torch")):
        torch.set_num_threads(options.threads)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    flags = {name: value for name, value in vars(options).items() if name not in ("policy", "device", "threads")}
    with PolicyServer(policy, **flags) as server:
        print(f"Serving {options.policy} at {server.url}. Ctrl-C stops it.", flush=True)
        if options.record:
            mark_from_keyboard(options.record.expanduser())
        server.wait()
