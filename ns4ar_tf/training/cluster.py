"""Where training runs: one device, the devices of one machine, or the workers in `TF_CONFIG`."""

import json
import os
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.progress import logger


@dataclass(frozen=True)
class Cluster:
    """Worker 0 is the chief, the only one that writes."""

    worker: int = 0
    workers: int = 1
    mirrored: bool = False

    @property
    def is_chief(self) -> bool:
        return self.worker == 0

    @property
    def strategy(self) -> Any:
        """Without workers or `mirrored`, that of the caller's `strategy.scope()`, if any."""
        from ns4ar_tf.backend import tf

        is_distributed = self.workers > 1 or self.mirrored
        return self._distributed_strategy if is_distributed else tf.distribute.get_strategy()

    @cached_property
    def _distributed_strategy(self) -> Any:
        from ns4ar_tf.backend import tf

        if self.workers > 1:
            # TensorFlow's GrpcServer::Init binds 0.0.0.0 whatever the host in TF_CONFIG is.
            logger.warning(
                "This worker listens on every network interface, without authentication or "
                "encryption. Allow only the other workers to reach its port in TF_CONFIG."
            )
            return tf.distribute.MultiWorkerMirroredStrategy()
        return tf.distribute.MirroredStrategy()

    def broadcast_from_chief(self, value: float) -> float:
        """The chief's value on every worker, so that all take the same decision."""
        if self.workers == 1:
            return value
        from ns4ar_tf.backend import tf

        def get_replica_value(context: Any) -> tf.Tensor:
            return tf.constant(value if context.replica_id_in_sync_group == 0 else 0, tf.float64)

        values = self.strategy.experimental_distribute_values_from_function(get_replica_value)
        return float(self.strategy.reduce("SUM", values, axis=None))


def get_user_shard(data: Interactions, worker: int, workers: int) -> range:
    """The consecutive users of `worker`, who have about 1/`workers` of the clicks."""
    starts = np.searchsorted(data.clicks.indptr, np.arange(workers) * data.clicks.nnz / workers)
    boundaries = [*map(int, starts), data.n_users]
    if len(set(boundaries)) <= workers:
        raise InputError(f"The data has too few users to share among {workers} workers.")
    return range(boundaries[worker], boundaries[worker + 1])


@cache  # so that it is logged once
def log_device(device: str, replicas: int) -> None:
    """Logs the type of `device`, such as /job:localhost/device:GPU:0, and the `replicas`."""
    device_type = device.split(":")[-2]
    if replicas > 1:
        logger.info("Training on %d %s devices", replicas, device_type)
    else:
        logger.info("Training on the %s", device_type)


def find_cluster(mirrored: bool = False) -> Cluster:
    """The cluster that `TF_CONFIG` describes. `mirrored` uses all GPUs of a single machine."""
    return _parse_tf_config(os.environ.get("TF_CONFIG") or "{}", mirrored)


@cache  # a process can join a cluster only once
def _parse_tf_config(text: str, mirrored: bool) -> Cluster:
    try:
        config = json.loads(text)
        jobs = config.get("cluster", {})
        tasks = [(job, i) for job in ("chief", "worker") for i in range(len(jobs.get(job, [])))]
        if len(tasks) < 2:
            return Cluster(mirrored=mirrored)
        return Cluster(tasks.index((config["task"]["type"], config["task"]["index"])), len(tasks))
    except ValueError, KeyError, TypeError, AttributeError:
        raise InputError(
            'TF_CONFIG should look like {"cluster": {"worker": ["host1:2222", "host2:2222"]}, '
            '"task": {"type": "worker", "index": 0}}.'
        ) from None
