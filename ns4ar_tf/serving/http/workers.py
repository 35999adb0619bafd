"""Serves from several processes, which share one copy of the model.

The supervisor loads the run and forks the workers, so the model's pages and everything that the
warm-up derived are shared. After a reload it forks new workers, and the earlier ones drain.
"""

import asyncio
import gc
import itertools
import mmap
import multiprocessing.connection
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import uvicorn

from ns4ar_tf.serving.http.metrics import ServiceMetrics
from ns4ar_tf.serving.http.reloader import POLL_INTERVAL_SECONDS, RunReloader
from ns4ar_tf.utils.progress import logger

DRAIN_TIMEOUT_SECONDS = 30
_ACCEPT_RETRY_SECONDS, _MAX_ACCEPT_DELAY_SECONDS = 0.001, 0.05


class WorkerSupervisor:
    """Keeps workers serving the current run of `reloader`.

    Args:
        config: Of each worker's server.
        listener: The socket from which all workers accept connections.
        reloader: Polled in the supervisor alone.
        metrics: Those of `config`'s application.
        worker_count: How many workers accept connections.
    """

    def __init__(
        self,
        config: uvicorn.Config,
        listener: socket.socket,
        reloader: RunReloader,
        metrics: ServiceMetrics,
        worker_count: int,
    ) -> None:
        self._config, self._listener = config, listener
        self._reloader, self._metrics = reloader, metrics
        self._processes: dict[int, BaseProcess] = {}  # by worker index, with the draining ones
        self._connection_counts = memoryview(mmap.mmap(-1, 4 * worker_count)).cast("i")  # shared

    def run_workers(self) -> None:
        """Runs the workers until SIGINT or SIGTERM, and replaces any that exits."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with self._metrics.share_counts():
            try:
                workers = list(map(self._start_worker, range(len(self._connection_counts))))
                while True:
                    time.sleep(POLL_INTERVAL_SECONDS)  # an exit ends only the backoff early
                    backoff = self._reloader.poll_interval - POLL_INTERVAL_SECONDS
                    multiprocessing.connection.wait([each.sentinel for each in workers], backoff)
                    is_outdated = self._reloader.poll_run()
                    for slot, worker in enumerate(workers):
                        if not worker.is_alive():
                            logger.warning("A worker exited with status %s.", worker.exitcode)
                            workers[slot] = self._start_worker(slot)
                        elif is_outdated and worker.pid:
                            os.kill(worker.pid, signal.SIGHUP)
                            workers[slot] = self._start_worker(slot)
            finally:
                for process in self._processes.values():
                    process.terminate()
                for process in self._processes.values():
                    process.join()

    def _start_worker(self, slot: int) -> BaseProcess:
        self._processes = {i: each for i, each in self._processes.items() if each.is_alive()}
        index = next(i for i in itertools.count() if i not in self._processes)
        server = _WorkerServer(self._config, self._listener, self._connection_counts, slot)
        process = multiprocessing.get_context("fork").Process(
            target=self._run_worker, args=(server, index)
        )
        process.start()
        self._processes[index] = process
        return process

    def _run_worker(self, server: _WorkerServer, index: int) -> None:
        gc.freeze()  # a collection would write to, and so copy, the supervisor's objects
        self._metrics.worker_index = index
        signal.signal(signal.SIGHUP, lambda *_: server.start_draining())
        with suppress(KeyboardInterrupt):
            server.run(sockets=[])  # it accepts connections itself


class _WorkerServer(uvicorn.Server):
    """Takes its share of the connections, and can exit without failing a request.

    uvicorn's own workers accept whatever is waiting, so one may get all of a client's pool. Its
    shutdown closes idle connections, on which a client may be sending just then.

    Args:
        config: The server's.
        listener: Where to accept connections.
        connection_counts: The open connections of each accepting worker, in shared memory.
        slot: This worker's index in `connection_counts`.
    """

    def __init__(
        self,
        config: uvicorn.Config,
        listener: socket.socket,
        connection_counts: memoryview,
        slot: int,
    ) -> None:
        super().__init__(config)
        self._listener, self._connection_counts, self._slot = listener, connection_counts, slot
        self._supervisor_pid = os.getpid()
        self._drain_deadline: float | None = None
        self._is_readable = asyncio.Event()
        connection_counts[slot] = 0

    def start_draining(self) -> None:
        """Accepts no more connections, and closes each open one with its next response."""
        self._drain_deadline = self._drain_deadline or time.monotonic() + DRAIN_TIMEOUT_SECONDS

    async def main_loop(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._accept_task = tasks.create_task(self._accept_connections())
            await super().main_loop()
            self._accept_task.cancel()

    async def on_tick(self, counter: int) -> bool:
        if os.getppid() != self._supervisor_pid:
            self.start_draining()
        if self._drain_deadline is not None:
            self._is_readable.set()  # so that `_accept_connections` returns
            connections = self.server_state.connections
            for connection in connections:
                connection.retire(within=0)
            is_drained = self._accept_task.done() and not connections
            self.should_exit |= is_drained or time.monotonic() > self._drain_deadline
        return await super().on_tick(counter)

    async def _accept_connections(self) -> None:
        loop, counts = asyncio.get_running_loop(), self._connection_counts
        protocol_class: Any = self.config.http_protocol_class
        make_protocol = partial(protocol_class, self.config, self.server_state, app_state={})
        self._listener.setblocking(False)
        while True:
            self._is_readable.clear()
            loop.add_reader(self._listener, self._is_readable.set)
            await self._is_readable.wait()
            loop.remove_reader(self._listener)
            deadline = loop.time() + _MAX_ACCEPT_DELAY_SECONDS
            while loop.time() < deadline:  # a worker with fewer connections goes first
                if self._drain_deadline is not None:
                    return
                counts[self._slot] = len(self.server_state.connections)
                if counts[self._slot] == min(counts):
                    break
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
            try:
                connection, _ = self._listener.accept()
                counts[self._slot] += 1
                await loop.connect_accepted_socket(make_protocol, connection)
            except OSError:  # another worker was faster, or there is no file descriptor left
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
