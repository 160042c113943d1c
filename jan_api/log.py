"""Sends the gateway's log to stderr, in one format for every process."""

import logging
import time


def log_to_stderr() -> None:
    log = logging.getLogger("jan_api")
    if not log.handlers:
        formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
        formatter.converter = time.gmtime
        handler = logging.StreamHandler()
        handler.setFormatter(formatter)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
