"""Actors on two Ray nodes on loopback: what each sends, and how many of them one learner can keep up with."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

import diffusion_policy
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.rl.actors import LOOPBACK, OBJECT_STORE_BYTES, import_ray
from diffusion_policy.rl.chooser_actor import ChooserActor, ChooserRunner
from diffusion_policy.rl.chooser_setup import first_round, make_learner, with_chooser
from diffusion_policy.rl.settings import Algorithm, PracticeSettings
from diffusion_policy.tasks.loading import load_torch


@contextmanager
def two_nodes() -> Iterator[str]:
    """A cluster with one CPU on each node. Yields its address."""
    import_ray(None)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": OBJECT_STORE_BYTES, "node_ip_address": LOOPBACK}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        yield cluster.address
    finally:
        cluster.shutdown()


def one_core_each(name: str, algo: Algorithm) -> None:
    """Each part by itself, since on a small machine they would take cores from each other."""
    policy, settings = load_torch(name, device="cpu"), PracticeSettings(algo=algo, reward="success")
    task = task_for_policy(policy, None, None)
    network, _ = with_chooser(policy.network, task, settings)
    learner = make_learner(network, task, settings, first_round(network, task, settings))
    actor = ChooserActor(ChooserRunner(network, task, settings), settings, 0, 1, ())
    weights = learner.weights(0, 0)
    actor.play(weights)
    playing_s = learning_s = decisions = size = 0.0
    for _ in range(6):
        began = time.process_time()
        experience = actor.play(weights)
        played = time.process_time()
        learner.absorb(experience)
        while not learner.needs_experience:
            learner.update(0.5)
        playing_s, learning_s = playing_s + played - began, learning_s + time.process_time() - played
        decisions, size = decisions + experience.decisions, size + experience.size_bytes
    sent = sum(array.nbytes for array in weights.arrays.values())
    print(
        f"{name}, {algo}: an actor makes {decisions / playing_s:,.0f} decisions/s of {size / decisions:.0f} bytes "
        f"({size / playing_s / 1e6:.1f} MB/s) and gets {sent / 1e3:.0f} kB of weights a round. "
        f"The learner uses {learner.reuse * decisions / learning_s:,.0f} decisions/s: "
        f"at a reuse of {learner.reuse:g}, {playing_s / learning_s:.1f} actors saturate it."
    )


def on_two_nodes(minutes: float) -> None:
    with two_nodes() as address, tempfile.TemporaryDirectory() as folder:
        options: dict = {"actors": 2, "address": address, "minutes": minutes, "rollouts": 0, "threads": 1}
        run = diffusion_policy.practise("pusht-state", out=Path(folder), resume=False, progress=False, **options)
    steady = [record for record in run.metrics if record.get("nodes_heard") == 2][1:]
    rate, size, lag = (
        np.median([each[key] for each in steady]) for key in ("decisions_per_s", "bytes_per_s", "policy_lag")
    )
    print(
        f"Two nodes, an actor on each: {rate / 2:,.0f} decisions/s and {size / 2e6:.1f} MB/s an actor, lag {lag:.0f}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1.0, help="of the run on two nodes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for policy_name in ("pusht-state", "pusht-image"):
        one_core_each(policy_name, "apex")
        one_core_each(policy_name, "impala")
    on_two_nodes(arguments.minutes)
