"""Validates the service's settings, and runs it in one process or in several."""

import ipaddress
import logging
import os
import re
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import uvicorn
from threadpoolctl import threadpool_limits

from ns4ar_tf.errors import InputError
from ns4ar_tf.serving.http.app import create_app
from ns4ar_tf.serving.http.metrics import ServiceMetrics
from ns4ar_tf.serving.http.middleware import request_logger
from ns4ar_tf.serving.http.reloader import RunReloader, ServedRun
from ns4ar_tf.serving.http.workers import WorkerSupervisor
from ns4ar_tf.serving.options import validate_integer
from ns4ar_tf.utils.progress import logger

TOKEN_VARIABLE = "NS4AR_API_TOKEN"
SHUTDOWN_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class ServerOptions:
    """The flags of `ns4ar serve`, which describe them."""

    host: str
    port: int
    workers: int
    request_log: bool
    allow_unauthenticated: bool

    def __post_init__(self) -> None:
        if not self.host:  # a socket would bind to every interface
            raise InputError("--host is empty. Give an address, such as 127.0.0.1.")
        if not 0 <= self.port < 2**16:
            raise InputError(f"--port should be from 0 to 65535, not {self.port}.")
        if validate_integer("--workers", self.workers, minimum=1) > 1 and sys.platform != "linux":
            raise InputError("--workers above 1 needs Linux, where processes can fork safely.")


def run_server(
    load_run: Callable[[], ServedRun], get_file_versions: Callable[[], Any], options: ServerOptions
) -> None:
    """Serves as `options` say until SIGINT or SIGTERM. See `RunReloader` for the rest."""
    token, host = _read_token(), options.host
    if not (token or options.allow_unauthenticated or _is_loopback(host)):
        raise InputError(
            f"--host={host} is not a loopback address, so other machines could read any user's "
            f"list. Set {TOKEN_VARIABLE} to a secret, or pass --allow_unauthenticated."
        )
    request_logger.propagate = False
    request_logger.setLevel(logging.INFO)
    request_logger.handlers = [logging.StreamHandler(sys.stdout)] if options.request_log else []
    # One BLAS thread, since concurrent requests already use the cores.
    with _open_listener(host, options.port) as listener, threadpool_limits(1, "blas"):
        reloader = RunReloader(load_run, get_file_versions)
        metrics = ServiceMetrics(reloader)
        config = uvicorn.Config(
            create_app(reloader, metrics, token),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,  # it would hold the ids of a query string
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        config.load()  # once, and not in each worker
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        access = "with a bearer token" if token else "without authentication"
        logger.info("Serving at %s, %s. %s/openapi.json describes it.", url, access, url)
        if options.workers > 1:
            WorkerSupervisor(config, listener, reloader, metrics, options.workers).run_workers()
        else:
            _serve_in_process(config, listener, reloader)


def _serve_in_process(
    config: uvicorn.Config, listener: socket.socket, reloader: RunReloader
) -> None:
    stop_event = threading.Event()
    threading.Thread(target=reloader.watch_run, args=(stop_event,), daemon=True).start()
    try:
        uvicorn.Server(config).run([listener])
    finally:
        stop_event.set()


def _read_token() -> str | None:
    if (token := os.environ.get(TOKEN_VARIABLE)) is None:
        return None
    if not re.fullmatch("[!-~]+", token := token.strip()):  # a secret that failed to load is empty
        raise InputError(
            f"{TOKEN_VARIABLE} should be visible ASCII characters without spaces, and not empty."
        )
    return token


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"Cannot listen: {error.strerror}. Change --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delayed ACK
    return listener
