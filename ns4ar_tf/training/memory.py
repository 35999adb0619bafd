"""Estimates a run's peak memory before it starts, and refuses one that cannot fit."""

import ctypes
import gc
import platform
import sys

import numpy as np
import psutil

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.errors import InputError
from ns4ar_tf.regions.settings import QueueSettings, SimilaritySettings
from ns4ar_tf.regions.similarity import limit_neighbours
from ns4ar_tf.samplers.pool import MAX_PER_USER_NEGATIVES
from ns4ar_tf.signals import EMBEDDINGS
from ns4ar_tf.training.config import Config
from ns4ar_tf.utils.memory import get_available_memory, get_used_memory
from ns4ar_tf.utils.parallel import get_thread_count

FIXED = "fixed"  # in an estimate: the log, the libraries and the buffers
_LIBRARY_BYTES = 900e6
_BUFFER_BYTES_PER_ROW, _MAX_BUFFER_BYTES = 1000, 500e6  # of ranking, and of the reranker
_TRAINABLE_SIGNALS = {EMBEDDINGS, "next_click"}
# Address space that is reserved and mostly never touched: code, stacks, and each thread's heap.
_TENSORFLOW_VIRTUAL_BYTES, _VIRTUAL_BYTES_PER_CORE = 2.8e9, 0.2e9
_MIN_VIRTUAL_BYTES = 1.6e9  # Arrow reserves less under a tight limit, and more once it is raised
_MIN_RSS_TO_RELEASE = 1.6e9  # a collection takes 0.2 s, too long for small jobs
_BYTES_PER_PAIR = 60  # the split's matrices, their transposes and the graph's copies
_BYTES_PER_EVENT = 36  # an item and a time, in each of the split's three stages
_BYTES_PER_NEIGHBOUR = 20  # in the similarity, and in the signals and baselines of the same shape
_TABLE_COPIES = 12  # weights, gradient, Adam's two, the average, the best, and the vectors
_COPIES_PER_LAYER = {"lightgcn": 1, "pinsage": 4}  # others are assumed to need NGCF's 10


def estimate_memory(data: Interactions, config: Config) -> dict[str, float]:
    """The peak resident bytes of a run, by the setting that lowers them, and under `FIXED`.

    Args:
        data: The training view. The last stage learns all rows of its table.
        config: The run's settings.
    """
    config, table = config.resolve_for_data(data), data.table
    growth = len(table) / max(data.row_count, 1)
    pair_bytes = _BYTES_PER_PAIR * (data.clicks.nnz + data.shown.nnz / 2)
    event_bytes = _BYTES_PER_EVENT * len(data.events.items) if data.events else 0
    library_bytes = 0 if "tensorflow" in sys.modules else _LIBRARY_BYTES
    buffer_bytes = min(_BUFFER_BYTES_PER_ROW * len(table), _MAX_BUFFER_BYTES)
    estimates = {
        FIXED: get_used_memory() + library_bytes + buffer_bytes,
        "--min_count": growth * (pair_bytes + event_bytes),
    }
    has_queues = isinstance(config.sampler, QueueSettings)
    if has_queues or config.run.blend:
        settings = config.sampler if has_queues else SimilaritySettings()
        pairs = growth * (data.clicks.T @ np.minimum(data.activity, settings.hub_cap))
        neighbours = limit_neighbours(settings.neighbours, data.n_items)
        entry_count = np.minimum(pairs, min(neighbours, data.n_items)).sum()
        estimates["--neighbours"] = _BYTES_PER_NEIGHBOUR * float(entry_count)
    if _TRAINABLE_SIGNALS.issubset(config.run.exclude_signals):
        return estimates
    return estimates | _estimate_training(data, config, growth)


def _estimate_training(data: Interactions, config: Config, growth: float) -> dict[str, float]:
    """The graph model's part, where the last stage has `growth` times the rows of `data`."""
    encoder, sampler = config.encoder, config.sampler
    user_count = max(data.n_users, int(data.table.users.max(initial=0)) + 1)
    item_count = max(data.n_items, int(data.table.items.max(initial=0)) + 1)
    per_layer = _COPIES_PER_LAYER.get(config.run.encoder, 10) * (not config.training.fanout)
    copies = _TABLE_COPIES + per_layer * getattr(encoder, "layers", 0)
    estimates = {"--dim": 4.0 * (user_count + item_count) * encoder.dim * copies}
    click_count = int(growth * data.clicks.nnz)
    batch_size = config.training.get_batch_size(click_count)
    if pool := min(getattr(sampler, "pool", 0), item_count):
        rows = batch_size * user_count / click_count if config.loss.is_softmax else batch_size
        share = getattr(sampler, "region_share", None) or 0  # by default too few to matter
        user_negatives = min(pool * share, MAX_PER_USER_NEGATIVES)
        vector_count = 4 * batch_size + rows * user_negatives
        estimates["--batch_size"] = 4.0 * (5 * rows * pool + vector_count * encoder.dim)
    else:
        scored_count = getattr(sampler, "candidates", getattr(sampler, "negatives", 1))
        estimates["--batch_size"] = 4.0 * batch_size * encoder.dim * (4 + scored_count)
    if isinstance(sampler, QueueSettings):
        entry_bytes = 2.0 if item_count <= 2**16 else 4.0
        estimates["--queue_size"] = entry_bytes * user_count * sampler.get_queue_width(item_count)
    return estimates


def release_memory() -> None:
    """Frees a finished stage: Keras models have reference cycles, and glibc keeps freed memory."""
    if get_used_memory() < _MIN_RSS_TO_RELEASE:
        return
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def check_address_space(data_bytes: float = 0) -> None:
    """Refuses a `ulimit -v` under which TensorFlow would abort.

    Args:
        data_bytes: The bytes that the work needs beside the libraries.
    """
    process = psutil.Process()
    if not hasattr(process, "rlimit") or (limit := process.rlimit(psutil.RLIMIT_AS)[0]) < 0:
        return
    required = max(process.memory_info().vms, _MIN_VIRTUAL_BYTES) + data_bytes
    if "tensorflow" not in sys.modules:
        required += _TENSORFLOW_VIRTUAL_BYTES + _VIRTUAL_BYTES_PER_CORE * get_thread_count()
    if required > limit:
        raise InputError(
            f"This needs about {required / 1e9:.1f} GB of address space, and `ulimit -v` allows "
            f"{limit / 1e9:.1f} GB. Raise that limit."
        )


def check_available_memory(data: Interactions, config: Config) -> None:
    """Refuses to train on `data` with `config` if memory or address space is short."""
    estimates, available = estimate_memory(data, config), get_available_memory()
    required, fixed_bytes = sum(estimates.values()), estimates.pop(FIXED)
    check_address_space(required - fixed_bytes)
    if required > available:
        flag = max(estimates, key=estimates.__getitem__)
        advice = "Raise --min_count to drop rare ids" if flag == "--min_count" else f"Lower {flag}"
        raise InputError(
            f"This run needs about {required / 1e9:.1f} GB of memory, and "
            f"{available / 1e9:.1f} GB is available. "
            f"{advice}: that part takes {estimates[flag] / 1e9:.1f} GB. "
            f"A new run can also train on fewer than these {data.n_users:,} users (--train_users)."
        )
