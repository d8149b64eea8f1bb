"""The process that workers are forked from. It imports torch once, and never computes.

It reads sockets from its control socket and forks a worker on each. When a worker ends, it writes
the exit status to that socket. When the engine hangs up a socket, or dies, it kills the workers.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

from oracle.core import registry
from oracle.engine.fork_server import WITH_ML_DTYPES
from oracle.engine.messages import Exited, encoded
from oracle.engine.worker import service

_POLL_MILLISECONDS = 10


def main() -> None:
    registry.ops()
    gc.freeze()  # so that collections in the workers copy no pages
    gc.enable()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # from here on there may be workers to end
    control = socket.socket(fileno=int(sys.argv[-1]))
    workers: dict[int, socket.socket] = {}
    try:
        while _step(control, workers):
            _reap(workers)
    finally:
        for pid in workers:
            _kill(pid)
        for pid in workers:
            os.waitpid(pid, 0)
    os._exit(0)


def _step(control: socket.socket, workers: dict[int, socket.socket]) -> bool:
    """Handle what has happened. False once the engine is gone."""
    poller = select.poll()
    poller.register(control, select.POLLIN)
    for channel in workers.values():
        poller.register(channel, 0)  # only a hang-up
    ready = {fd for fd, _ in poller.poll(_POLL_MILLISECONDS if workers else None)}
    for pid, channel in workers.items():
        if channel.fileno() in ready:
            _kill(pid)
    if control.fileno() not in ready:
        return True
    message, fds, _, _ = socket.recv_fds(control, 1, 2)
    if message:
        if message == WITH_ML_DTYPES:
            with contextlib.suppress(ImportError):  # a worker then says so
                importlib.import_module("ml_dtypes")
        channel, log = socket.socket(fileno=fds[0]), fds[1]
        if not (pid := os.fork()):
            _become_worker(channel, log, [control, *workers.values()])
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        workers[pid] = channel
        os.close(log)
    return bool(message)


def _become_worker(channel: socket.socket, log: int, others: list[socket.socket]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for each in others:
            each.close()
        for stream in (1, 2):
            os.dup2(log, stream)
        service.serve(channel)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(70)


def _reap(workers: dict[int, socket.socket]) -> None:
    while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        pid, status = ended
        if channel := workers.pop(pid, None):
            _kill(pid)  # whatever it started
            line = encoded(Exited(os.waitstatus_to_exitcode(status)))
            with channel, contextlib.suppress(OSError):
                channel.send(b"\n" + line, socket.MSG_DONTWAIT)


def _kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
