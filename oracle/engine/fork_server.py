"""Starts worker processes and talks to them. When it closes, none is left."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Self

import oracle
from oracle.declare import UsageError
from oracle.engine.messages import Exited, decoded, encoded
from oracle.engine.targets import IN_WORKER, StopLoading

# Loads this very copy of the package, wherever it is, and puts nothing else on the path.
# Collecting while torch is imported would take a quarter of that time.
_BOOTSTRAP = """
import gc, importlib.util, sys
gc.disable()
spec = importlib.util.spec_from_file_location("oracle", sys.argv[1])
sys.modules["oracle"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["oracle"])
from oracle.engine.worker.zygote import main
main()
"""
_PROBE = """
import importlib.util, sys
missing = [name for name in ("torch", "numpy") if not importlib.util.find_spec(name)]
print("it has no " + " and no ".join(missing) if missing else "ready")
"""
_TUNING = {
    # Most cases are tiny: threads would only spin, and take the other workers' cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # A case frees all that it allocates. Huge pages, and a heap that stays, spare the page faults.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{each}"
        for each in ("hugetlb=1", f"mmap_threshold={2**25}", f"trim_threshold={2**26}")
    ),
}
_LOG_TAIL = 4000
_PRINTED_TAIL = 2**18
PLAIN, WITH_ML_DTYPES = b"w", b"m"  # the requests for a worker
_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
_channels_lock = threading.Lock()
_interruptions: list[bool] = []


class OurError(Exception):
    """The oracle itself failed. It says nothing about the kernel."""


class Lost(Exception):
    """A worker gave no answer: it ended with `status`, or, if that is None, it timed out."""

    def __init__(self, status: int | None, log: str) -> None:
        super().__init__(
            f"a worker {'timed out' if status is None else f'ended ({status})'}:\n{log}"
        )
        self.status = status
        self.log = log


@contextlib.contextmanager
def interrupting() -> Iterator[None]:
    """Ctrl-C for every thread: all workers end, and waiting for one raises `KeyboardInterrupt`."""
    with _channels_lock:
        _interruptions.append(True)
        for channel in _channels:
            channel.hang_up()
    try:
        yield
    finally:
        _interruptions.pop()


class Channel:
    """One worker process. Hanging up kills it."""

    def __init__(self, link: socket.socket, log: IO[bytes], zygote_log: IO[bytes]) -> None:
        self._link = link
        self._lines = link.makefile("rb")
        self._log = log
        self._zygote_log = zygote_log
        with _channels_lock:
            _channels.add(self)
            if _interruptions:
                self.hang_up()

    def send(self, request: object) -> None:
        with contextlib.suppress(OSError):  # `receive` tells why
            self._link.settimeout(None)
            self._link.sendall(encoded(request))

    def receive(self, timeout: float) -> object:
        try:
            self._link.settimeout(min(timeout, 1e6))
            for line in self._lines:
                # A crash may have cut the line short.
                with contextlib.suppress(ValueError, EOFError, pickle.UnpicklingError):
                    if isinstance(message := decoded(line), Exited):
                        raise Lost(message.status, _tail(self._log))
                    return message
        except TimeoutError:
            raise Lost(None, _tail(self._log)) from None
        except OSError:
            pass
        if _interruptions:
            raise KeyboardInterrupt
        raise OurError(f"the worker processes could not run:\n{_tail(self._zygote_log)}")

    def printed(self) -> str:
        """What the worker has printed, or the end of that."""
        return _tail(self._log, _PRINTED_TAIL)

    def forget_printed(self) -> None:
        os.ftruncate(self._log.fileno(), 0)

    def hang_up(self) -> None:
        """Also wakes a thread that waits in `receive`."""
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        for each in (self._lines, self._link, self._log):
            each.close()


class ForkServer:
    """Forks workers from one process that has imported torch, so each starts in milliseconds."""

    def __init__(
        self,
        launcher: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        python: str | os.PathLike[str] | None = None,
    ) -> None:
        """`launcher` is a command that runs the interpreter, such as a sanitizer.

        Workers of another `python` see this package, and nothing else that is installed here.
        """
        if IN_WORKER in os.environ:
            raise StopLoading
        interpreter, inherited = sys.executable, dict(os.environ)
        if python is not None:
            interpreter = _interpreter(os.fspath(python))
            inherited["PATH"] = os.pathsep.join(
                [str(Path(interpreter).parent), *os.get_exec_path()]
            )
        self._control, theirs = socket.socketpair()
        self._lock = threading.Lock()
        self.companions = contextlib.ExitStack()  # closed with it
        self.ml_dtypes = False  # it takes a second to import, so only once a target has used it
        self._log = _log_file()
        command = [*launcher, interpreter, "-P", "-u", "-c", _BOOTSTRAP, oracle.__file__]
        with theirs:
            self._zygote = subprocess.Popen(
                [*command, str(theirs.fileno())],
                env={**_TUNING, **inherited, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the engine alone
            )

    def spawn(self) -> Channel:
        (ours, theirs), log = socket.socketpair(), _log_file()
        with theirs, self._lock, contextlib.suppress(OSError):  # the channel tells why
            request = WITH_ML_DTYPES if self.ml_dtypes else PLAIN
            socket.send_fds(self._control, [request], [theirs.fileno(), log.fileno()])
        return Channel(ours, log, self._log)

    def close(self) -> None:
        self.companions.close()
        self._control.close()
        self._zygote.terminate()  # heeded only while it is still importing
        self._zygote.wait()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _interpreter(given: str) -> str:
    """An interpreter, by its path, its name or its environment's folder, that can run a worker."""
    path = Path(given).expanduser()
    if not (found := shutil.which(path / "bin" / "python" if path.is_dir() else path)):
        raise UsageError(f"--python {given}: there is no such interpreter; check the path")
    try:
        command = [found, "-P", "-c", _PROBE]  # -P came with Python 3.11
        probe = subprocess.run(command, capture_output=True, timeout=60, stdin=subprocess.DEVNULL)
        answer = probe.stdout.decode(errors="replace").strip().rpartition("\n")[2]
    except (OSError, subprocess.TimeoutExpired):
        answer = ""
    if answer != "ready":
        cause = answer if answer.startswith("it has no") else "it is not Python 3.11 or newer"
        raise UsageError(f"--python {given}: {cause}. A worker needs torch and NumPy")
    return str(Path(found).absolute())  # not resolved: a virtual environment's is a link


def oom_kills() -> str:
    """Changes whenever the system kills a process for want of memory."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/vmstat").read_text().splitlines()
        return next((line for line in lines if line.startswith("oom_kill ")), "")
    return ""


def _log_file() -> IO[bytes]:
    return tempfile.TemporaryFile("a+b")


def _tail(log: IO[bytes], most: int = _LOG_TAIL) -> str:
    size = os.fstat(log.fileno()).st_size
    return os.pread(log.fileno(), min(size, most), max(size - most, 0)).decode(errors="replace")
