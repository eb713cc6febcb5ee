"""Share a kernel's rows among the cores.

Plain threads stand in for numba's `prange`, which compiles far more slowly and whose thread pools either abort the
process (after a fork, or under concurrent calls) or share their settings with torch's OpenMP.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numba

# The cores that this process may use, unless the environment variable of the same name says otherwise.
THREADS: int = numba.config.NUMBA_NUM_THREADS


def share(work: Callable[[slice], None], count: int, least: int) -> None:
    """Call `work` on slices that cover `range(count)`. Waking a thread pays only for `least` rows or more."""
    parts = min(THREADS, count // least)
    if parts < 2:
        work(slice(0, count))
        return
    own, *others = (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))
    futures = [_pool().submit(work, rows) for rows in others]
    try:
        work(own)
    finally:
        wait(futures)
    for future in futures:
        future.result()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS - 1, thread_name_prefix="pusht_sim")


# A forked child inherits the pool without its threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
