"""Puts torch's threads to sleep while the daemon computes.

After each operation, OpenMP's workers spin for milliseconds in wait for the next, on the very cores
that a daemon on the same machine needs. GOMP_SPINCOUNT is read before this package can set it, and
would slow every local operation. So the workers get a parallel region to run instead, whose whole
body is sem_wait: they sleep for exactly as long as the call lasts.
"""

import ctypes
import sys

import torch

# A library's handle also finds the symbols of those that it links: torch's own OpenMP, and libc.
# PyDLL keeps the interpreter's lock, which none of these calls holds for long.
SPINS = sys.platform == "linux" and torch.backends.openmp.is_available()
runtime = ctypes.PyDLL(torch._C.__file__) if SPINS else None
Semaphore = ctypes.c_int64 * 16  # at least a sem_t


class Parking:
    """A context in which torch's workers sleep. An operation inside it runs on one thread."""

    def __enter__(self) -> None:
        if runtime:
            self._semaphore = Semaphore()
            runtime.sem_init(self._semaphore, 0, 0)
            runtime.GOMP_parallel_start(runtime.sem_wait, self._semaphore, torch.get_num_threads())

    def __exit__(self, *_: object) -> None:
        if runtime:
            for _worker in range(1, runtime.omp_get_num_threads()):
                runtime.sem_post(self._semaphore)
            runtime.GOMP_parallel_end()
