"""ONNX against torch, and the policy server under the real openpi-client: `make bench-deploy`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch

import diffusion_policy
from diffusion_policy.deploy.export import sample_history
from diffusion_policy.evaluation.result import summarise
from diffusion_policy.evaluation.rollout import Episode
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.tasks.loading import load_torch
from pusht_sim import PushTEnv

NAME = "pusht-image"


def chunk_ms(policies: list[Policy], history: Arrays) -> list[float]:
    """The policies take turns of 100 predictions."""
    row, times = {name: values[:1] for name, values in history.items()}, np.empty((len(policies), 10, 100))
    for turn, index, repeat in np.ndindex(10, len(policies), 100):
        began = time.perf_counter()
        policies[index].predict(row, seed=repeat)
        times[index, turn, repeat] = time.perf_counter() - began
    return (1000 * np.median(times, (1, 2))).tolist()


@contextmanager
def served(policy: str, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "diffusion_policy", "serve", policy, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().split(" at ")[-1].split(". ")[0], psutil.Process(server.pid)
        finally:
            server.terminate()


def requests(peer: Path, url: str, file: Path, clients: int, count: int) -> dict[str, float]:
    script = Path(__file__).with_name("peers") / "openpi_requests.py"
    command = [peer / "bin/python", script, url, file, "--clients", str(clients), "--requests", str(count)]
    return json.loads(subprocess.check_output(list(map(str, command))))


def drive(peer: Path, url: str, episodes: int) -> list[Episode]:
    """The client is pure Python, so its installed files serve here, beside the simulator. It sends no seed."""
    sys.path += map(str, peer.glob("lib/*/site-packages"))
    from openpi_client.action_chunk_broker import ActionChunkBroker
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    broker, played = ActionChunkBroker(WebsocketClientPolicy(url), 8), []
    env = PushTEnv(legacy=True, render_action=False)
    for seed in REPORTING_SEEDS[:episodes]:
        broker.reset()
        rewards: list[float] = []
        state, done = env.reset(seed=seed)[0], False
        seen = deque([(env.render(), state[:2])] * 2, maxlen=2)
        while not done and len(rewards) < 300:
            image, position = map(np.stack, zip(*seen, strict=True))
            state, reward, done, _, _ = env.step(broker.infer({"image": image, "agent_pos": position})["actions"])
            seen.append((env.render(), state[:2]))
            rewards.append(reward)
        played.append(Episode(seed, max(rewards), done, len(rewards)))
    return played


def main(peer: Path, episodes: int, folder: Path) -> None:
    torch.set_num_threads(1)
    for name in (f"{NAME}-improved", NAME):
        policy, error = load_torch(name), diffusion_policy.export(name, folder / name).error
        history, exported = sample_history(policy), diffusion_policy.load(folder / name, threads=1)
        torch_ms, onnx_ms = chunk_ms([policy, exported], history)
        print(f"{name}, one core: torch {torch_ms:.2f} ms, onnxruntime {onnx_ms:.2f} ms. They differ by {error:.1g}.")
    file = folder / "requests.npz"
    np.savez(file, allow_pickle=False, actions=policy.predict(history, seed=range(16)), **history)
    for backend, local, source in [("torch", policy, NAME), ("onnxruntime", exported, str(folder / NAME))]:
        with served(source, "--threads", "1") as (url, server):
            pairs = [(requests(peer, url, file, 1, 500)["median_ms"], *chunk_ms([local], history)) for _ in range(3)]
            added = statistics.median(remote - direct for remote, direct in pairs)
            print(f"Serving {backend} adds {added:.2f} ms to a request.")
            with ThreadPoolExecutor(1) as pool:
                load, memory = pool.submit(requests, peer, url, file, 16, 10_000), []
                while not wait([load], 0.25).done:
                    memory.append(server.memory_info().rss / 1e6)
            course = ", ".join(f"{memory[len(memory) * quarter // 4 - 1]:.1f}" for quarter in range(1, 5))
            print(f"16 clients: {load.result()['right']:,} of 10,000 replies are right. MB by quarter: {course}")
    if episodes:
        with served(str(folder / NAME), "--threads", "1") as (url, _):
            print("Driven by openpi-client:", summarise(drive(peer, url, episodes), {}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--openpi", type=Path, default=Path(".venv-openpi"), help="its virtual environment")
    parser.add_argument("--episodes", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.openpi, arguments.episodes, Path(temporary))
