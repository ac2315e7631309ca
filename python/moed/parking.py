"""Puts torch's threads to sleep while the daemon computes.

After each operation, OpenMP's workers spin for milliseconds in wait for the next, on the very cores
that a daemon on the same machine needs. GOMP_SPINCOUNT is read before this package can set it, and
would slow every local operation. So the workers get a parallel region to run instead, whose whole
body is to wait for a lock: they sleep for exactly as long as the call lasts.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

LOCK_SYMBOLS = [f"pthread_rwlock_{verb}" for verb in ("init", "wrlock", "rdlock", "unlock")]
SYMBOLS = ["GOMP_parallel_start", "GOMP_parallel_end", *LOCK_SYMBOLS]
Lock = ctypes.c_int64 * 16  # at least a pthread_rwlock_t


@cache
def find_runtime() -> ctypes.PyDLL | None:
    """torch's library, if it has all the SYMBOLS. A library's handle also finds the symbols of
    those that it links, which here are torch's own OpenMP, and libc."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    library = ctypes.PyDLL(torch._C.__file__)
    return library if all(hasattr(library, symbol) for symbol in SYMBOLS) else None


@contextmanager
def parked(wanted: bool) -> Iterator[None]:
    """A context in which torch's workers sleep, if that is wanted and possible. An operation inside
    it runs on one thread."""
    runtime = find_runtime() if wanted else None
    if not runtime:
        yield
        return
    lock, threads = Lock(), torch.get_num_threads()
    runtime.pthread_rwlock_init(lock, None)
    runtime.pthread_rwlock_wrlock(lock)
    try:
        runtime.GOMP_parallel_start(runtime.pthread_rwlock_rdlock, lock, threads)
        yield
    finally:
        try:
            runtime.pthread_rwlock_unlock(lock)  # wakes them all at once
        finally:  # even after Ctrl-C, or torch would stay on one thread
            runtime.GOMP_parallel_end()
