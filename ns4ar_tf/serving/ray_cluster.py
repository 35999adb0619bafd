"""Maps a function over batches on a Ray cluster."""

import logging
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any
from urllib.parse import urlsplit

from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.extras import require_extra

with require_extra("ray", "ray_address"):
    import ray

CONNECT_TIMEOUT_SECONDS = 10
MAX_RETRIES = 10  # of one batch, after its worker or node dies
_PENDING_TASKS_PER_CPU = 2  # bounds the memory if the consumer is slow


def map_on_cluster[Result](
    function: Callable[..., Result], batches: Iterable[tuple], address: str
) -> Iterator[Result]:
    """`itertools.starmap(function, batches)`, with each call as a task of the cluster at `address`.

    Ray repeats the task of a worker that dies. Only this process consumes results, once each.
    """
    with _connect(address):
        call_remotely: Any = ray.remote(_call_function).options(max_retries=MAX_RETRIES).remote
        stored_function = ray.put(function)  # a node's workers share the arrays that it holds
        pending: deque[Any] = deque()
        for batch in batches:
            pending.append(call_remotely(stored_function, batch))
            while len(pending) >= _PENDING_TASKS_PER_CPU * ray.cluster_resources().get("CPU", 1):
                yield ray.get(pending.popleft())
        while pending:
            yield ray.get(pending.popleft())


def _call_function[Result](function: Callable[..., Result], arguments: tuple) -> Result:
    return function(*deepcopy(arguments))  # Ray's arrays are read-only


@contextmanager
def _connect(address: str) -> Iterator[None]:
    """Connects during the block, unless the calling program has its own connection."""
    is_connected = ray.is_initialized()
    try:
        if not is_connected:
            _check_reachable(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)  # stdout has rows
        yield
    except (ConnectionError, ray.exceptions.RayError) as error:
        reason = str(error).strip().splitlines()[-1]  # after a worker's traceback
        raise InputError(f"The Ray cluster at {address} failed: {reason}") from None
    finally:
        if not is_connected:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself tries a closed port for minutes, and starts a new cluster for "local"."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it should be HOST:PORT or auto")
        socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_SECONDS).close()
    except (ValueError, OSError) as error:
        raise InputError(f"No Ray cluster answers at ray_address={address}: {error}.") from None
