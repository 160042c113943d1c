"""The ways to start the gateway, and the gunicorn settings that they share.

`serve` is for `jan-api serve`; wsgi.py and conf/gunicorn.conf.py use the two `*_from_environment`. All of
this runs in gunicorn's master, which must not import the app: most of its pages end up in memory twice.
"""

import contextlib
import errno
import math
import os
import resource
import shutil
import signal
import socket
import sys
import time
from functools import cache
from typing import Any
from wsgiref.types import WSGIApplication

from gunicorn.app.base import BaseApplication

from jan_api.access.exposure import load_servable
from jan_api.config.address import authority
from jan_api.config.schema import Config, Server
from jan_api.config.source import ConfigSource
from jan_api.errors import ConfigError
from jan_api.log import log_to_stderr
from jan_api.runtime.reloading import LastGood
from jan_api.runtime.worker_rpc import run_folder
from jan_api.server.worker import CLEAN_UP_SECONDS

# On this exit status of a worker's, gunicorn stops instead of starting another.
_APP_LOAD_ERROR = 4
# Beyond the admission limit: for health checks, refusals, and clients that are slow to send or to leave.
_SPARE_THREADS = 1024
_IDLE_CONNECTIONS = 2048
# The master looks at its workers every second.
_PAUSE_SECONDS = 5


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, source: ConfigSource, config: Config, workers: int) -> None:
        self._source, self._last_good = source, LastGood(config)
        self._settings = _gunicorn_settings(config, workers)
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._settings.items():
            self.cfg.set(name, value)

    def load(self) -> WSGIApplication:
        from jan_api.web.app import create_app

        return create_app(self._source, self._last_good)


def serve(source: ConfigSource, workers: int = 1) -> None:
    config = load_servable(source)
    _check_address(config.server)
    _Application(source, config, workers).run()


def _check_address(server: Server) -> None:
    """gunicorn would retry for five seconds, with two lines of log for each try."""
    family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((server.host, server.port))
    except OSError as error:
        address = authority(server.host, server.port)
        if error.errno == errno.EADDRINUSE:
            fix = "stop that, or pass --port"
            sys.exit(f"{address} is already in use, perhaps by Jan or another gateway; {fix}.")
        sys.exit(f"Cannot listen on {address}: {error.strerror}; check --host and --port.")


@cache
def _last_good() -> LastGood:
    """Made once: in the master if conf/gunicorn.conf.py is in use, and then inherited by each worker."""
    return LastGood(load_servable(ConfigSource.find()))


def settings_from_environment() -> dict[str, Any]:
    try:
        return _gunicorn_settings(_last_good().load()[0])
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


def app_from_environment() -> WSGIApplication:
    from jan_api.web.app import create_app

    try:
        return create_app(ConfigSource.find(), _last_good())
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(_APP_LOAD_ERROR if "gunicorn" in os.environ.get("SERVER_SOFTWARE", "") else 2)


def _gunicorn_settings(config: Config, workers: int = 1) -> dict[str, Any]:
    server = config.server
    threads = server.max_requests + _SPARE_THREADS
    connections = threads + _IDLE_CONNECTIONS

    def on_starting(arbiter: Any) -> None:
        log_to_stderr()
        _allow_open_files(connections + 2 * server.max_requests + 256)
        folder = run_folder(arbiter.pid)
        shutil.rmtree(folder)
        # Asking for the folder again would make it, in a temporary folder that may be gone by then.
        arbiter.cfg.set("on_exit", lambda _: shutil.rmtree(folder, ignore_errors=True))
        # gunicorn's own answer to SIGHUP cuts long streams, and ends the server if the config is broken.
        arbiter.handle_hup = lambda: arbiter.kill_workers(signal.SIGHUP)
        _excuse_pauses(arbiter)

    return {
        "bind": authority(server.host, server.port),
        "workers": workers,
        "worker_class": "jan_api.server.worker.Worker",
        "threads": threads,
        "worker_connections": connections,
        # Longer than clients and proxies keep a connection, so that they close it and we do not.
        "keepalive": 75,
        "graceful_timeout": math.ceil(server.drain_timeout) + CLEAN_UP_SECONDS,
        "http_parser": "fast",
        "sendfile": False,
        # It would offer reload and shutdown at one path that all gunicorns of this user share.
        "control_socket_disable": True,
        # Otherwise a loopback client could set SCRIPT_NAME and PATH_INFO by header.
        "forwarder_headers": "",
        # No header is trusted from anyone, so gunicorn need not look up each request's address.
        "secure_scheme_headers": {},
        "forwarded_allow_ips": "*",
        "loglevel": "warning",
        "proc_name": "jan-api",
        "on_starting": on_starting,
    }


def _excuse_pauses(arbiter: Any) -> None:
    """gunicorn kills a worker that has been silent for long, even if the master was paused along with it."""
    murder_workers, last_round = arbiter.murder_workers, time.monotonic()

    def check_workers() -> None:
        nonlocal last_round
        if time.monotonic() - last_round > _PAUSE_SECONDS:
            for worker in list(arbiter.WORKERS.values()):
                worker.tmp.notify()
        last_round = time.monotonic()
        murder_workers()

    arbiter.murder_workers = check_workers


def _allow_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
