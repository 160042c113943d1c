"""Watches processes that are not our own children."""

import psutil


def is_running(process: psutil.Process) -> bool:
    """False also for one that has died and that its parent has not yet reaped."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
