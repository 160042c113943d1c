"""Picks engines out of a tree of processes, any of which may end meanwhile."""

import contextlib

import psutil

from tests.support.processes import is_running


def marked(processes, mark):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if is_running(process) and mark in " ".join(process.cmdline()):
                found.append(process)
    return found


def running(gateway, mark):
    return marked(gateway.children(), mark)
