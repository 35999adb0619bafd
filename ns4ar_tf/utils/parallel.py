"""Threads for loops whose work is in NumPy, SciPy or Numba, which release the interpreter lock."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ns4ar_tf.utils.deadline import check_deadline
from ns4ar_tf.utils.progress import make_progress_bar

_BUFFERED_RESULTS_PER_THREAD = 16  # bounds the memory if the consumer is slow


def get_thread_limit() -> str:
    """OMP_NUM_THREADS, which joblib and job schedulers set; empty for no limit."""
    return os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]


def get_thread_count() -> int:
    """The number of cores that this process may use."""
    return max(1, int(get_thread_limit() or os.process_cpu_count() or 1))


def split_into_slices(length: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `range(length)`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def split_into_index_batches(length: int, size: int) -> list[np.ndarray]:
    """`split_into_slices` as index arrays. A `length` of 0 gives one empty array."""
    slices = split_into_slices(length, max(1, size)) or [slice(0, 0)]
    return [np.arange(batch.start, batch.stop) for batch in slices]


def map_slices[Result](
    function: Callable[[slice], Result], slices: Sequence[slice], label: str
) -> Iterator[Result]:
    """Yields `function` of each of `slices`, in order, with a progress bar named `label`."""
    thread_count = get_thread_count()
    pool = ThreadPoolExecutor(thread_count)
    try:
        results = pool.map(function, slices, buffersize=_BUFFERED_RESULTS_PER_THREAD * thread_count)
        for result in make_progress_bar(results, label, total=len(slices)):
            check_deadline()
            yield result
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the queued slices
