"""Doing one job per subject on all cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import loky

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread holds one whole scan, so memory, not cores, is the limit on a large machine.
_MOST_THREADS = 8
_core_limit: int | None = None
_thread_limit = _MOST_THREADS


def limit_cores(count: int | None) -> None:
    """For a process that shares its machine."""
    global _core_limit
    _core_limit = count


def limit_threads(count: int | None) -> None:
    """Of `map_in_threads`. 0 is taken as 1, since the caller's own thread only waits."""
    global _thread_limit
    _thread_limit = _MOST_THREADS if count is None else max(count, 1)


def usable_cores() -> int:
    """Cores that this process may use, within any container quota or affinity mask."""
    return min(cores := loky.cpu_count(), _core_limit or cores)


def map_in_threads(job: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Results in order. Threads need no fork or shared memory, and zlib, NumPy and torch release the GIL."""
    pool = ThreadPoolExecutor(min(usable_cores(), _thread_limit))
    try:
        yield from pool.map(job, items)
    finally:
        pool.shutdown(cancel_futures=True)


def one_ahead(job: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Results in order, from a thread that works on the next while the caller uses this one. Stages can be chained."""
    with ThreadPoolExecutor(1) as pool:
        waiting = None
        for item in items:
            waiting, ready = pool.submit(job, item), waiting
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()
