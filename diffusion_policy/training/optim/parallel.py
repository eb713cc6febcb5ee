"""Independent jobs on cores of their own.

Our matrices are small, so torch gains little from splitting one among cores. Two jobs, each with half of the cores,
gain more.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


@contextmanager
def sharing_cores(jobs: int) -> Iterator[None]:
    """Leave this thread its share of the cores. Between jobs too: woken OpenMP threads would spin on into the next."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // jobs))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def on_threads(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run the first here and the others beside it, each with as many cores as this thread has."""

    def run(job: Callable[[], T], threads: int) -> T:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return job()

    others = [_thread(number).submit(run, job, torch.get_num_threads()) for number, job in enumerate(jobs[1:])]
    try:
        return [jobs[0](), *(other.result() for other in others)]
    finally:
        wait(others)


@functools.cache
def _thread(number: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix=f"diffusion_policy-{number}")


# A forked child inherits the pools without their threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread.cache_clear)
