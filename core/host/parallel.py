"""Spreads calls over every core, for work that spends its time outside the GIL."""

import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from .machine import usable_cpus

T = TypeVar("T")


def run_all(calls: Sequence[Callable[[], T]], *, spread: bool = True) -> list[T]:
    """Each call's result, in order. If it raises a call's error, no other call is still running.

    The calling thread works too, so a busy pool delays nobody, and a call may call this itself.
    Without `spread` it works alone, which is quicker for calls of under about 100 µs.
    """
    if not spread or (num_helpers := min(len(calls), usable_cpus()) - 1) < 1:
        return [call() for call in calls]
    results: list[Any] = [None] * len(calls)
    waiting = deque(enumerate(calls))

    def work() -> None:
        while True:
            try:
                index, call = waiting.popleft()
            except IndexError:
                return
            results[index] = call()

    try:
        helpers = [_pool().submit(work) for _ in range(num_helpers)]
    except RuntimeError:  # The main thread has ended, and the pool with it.
        return [call() for call in calls]
    try:
        work()
    finally:
        waiting.clear()
        wait(started := [helper for helper in helpers if not helper.cancel()])
    for helper in started:
        helper.result()
    return results


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, usable_cpus() - 1), thread_name_prefix="spread")


if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads, though the pool would count on them.
    os.register_at_fork(after_in_child=_pool.cache_clear)
