"""`diffusion-policy serve`: serve a policy over a WebSocket."""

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
    """The policy: a run folder, a checkpoint folder, an ONNX export or a bundled policy's name."""
    host: str = "127.0.0.1"
    """The address to listen on. The default admits only this machine; 0.0.0.0 admits any client with the API key."""
    port: int = 8000
    """The port to listen on. With 0, any free port is used."""
    api_key: str | None = None
    """The key that clients must send. Prefer the variable DIFFUSION_POLICY_API_KEY, which other users cannot read in
    the process list. If the host is not a loopback address and no key is given, one is made and printed."""
    max_message_mb: float | None = None
    """Refuse messages over this size. The default is 4, or enough for a request's float32 or 1080 x 1920 images."""
    keys: JsonObject = field(default_factory=dict)
    """A JSON map from features to a request's keys, such as {"img": "observation/image", "state": "arm+gripper"}."""
    default_prompt: str | None = None
    """The instruction for a request that has none."""
    speed: float = 1.0
    """Move the robot at this fraction of the demonstrated speed."""
    control_hz: float | None = None
    """The rate of the robot's control loop, if it differs from the demonstrations'. Actions are interpolated to it."""
    action_horizon: int | None = None
    """Predict a new chunk after this many steps. Use it to replan sooner than the policy was trained to."""
    ease_in: bool = False
    """Begin each episode by leading the robot slowly to the nearest demonstrated start."""
    record: Path | None = None
    """Record each episode as a trial in this folder. Type s or f here to mark the latest as a success or a failure."""
    device: str = "auto"
    """The device that runs the policy: auto, cpu, mps, cuda or cuda:N."""
    threads: int | None = None
    """The number of CPU threads for each prediction. Small policies are fastest with 1."""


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
