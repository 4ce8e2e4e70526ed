"""Noticing SIGTERM, SIGHUP and fatal signals, with no Python handler and no need for the GIL.

faulthandler's C handler writes the stacks to a file, which the watchdog and the neighbours look
at. To Python, the signal still has its default action: a script that installs a handler later
replaces ours and is never asked to chain to it, and the wakeup fd stays free.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import sys
import time
from multiprocessing.process import BaseProcess
from typing import Any, Callable, NoReturn

from .._host import procfs
from .._host.folder import ENDINGS, STACK_SIGNAL
from .._torch.patching import Patches
from .._torch_source.frames import is_starting_loader_worker

_WORKER_PATIENCE = 0.25

_Function = Callable[..., Any]
get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class Signals:
    """Owns the handlers and their files. The script's thread installs them, and any may ask."""

    def __init__(self) -> None:
        self._fault_file = -1
        self._ending_files: dict[int, int] = {}
        self._workers_path = ""
        self._handlers: dict[int, int] = {}
        #: The script's calls of faulthandler.register that our own registration stands in for.
        self._requests: dict[int, _DumpRequest] = {}
        self._undo_patches: Callable[[], None] = lambda: None

    def install(self, stem: str) -> None:
        """Take only what nobody else has taken. Stacks go to `stem`.term, .hup and .fault."""

        self._fault_file = _open_log(f"{stem}.fault")
        self._workers_path = f"{stem}.workers"
        for name, suffix in ENDINGS.items():
            number = signal.Signals[name]
            self._ending_files[number] = _open_log(f"{stem}.{suffix}")
            # Process 1 ignores a signal for which it has no handler, and must go on doing so.
            if _is_free(number) and os.getpid() != 1:
                # Next in the chain is libc's alarm(), called with the signal's number. So if the
                # GIL is never free again, SIGALRM still ends the process: 15 s or 1 s later.
                _set_alarm_as_handler(number)
                self._register(number, self._ending_files[number], chain=True)
        if STACK_SIGNAL is not None and _is_free(STACK_SIGNAL):
            self._register(STACK_SIGNAL, self._fault_file, chain=False)
        if not faulthandler.is_enabled():
            faulthandler.enable(self._fault_file)
            self._handlers[signal.SIGSEGV] = get_handler(signal.SIGSEGV)
        patches = Patches()
        self._undo_patches = patches.undo
        patches.wrap(faulthandler, "register", self._register_for_script)
        patches.wrap(faulthandler, "unregister", self._unregister_for_script)
        patches.wrap(BaseProcess, "start", self._start_process)

    def stack_of_worker(self, pid: int) -> str:
        """Only of one that sleeps: then its frames hold still, and it comes to no harm."""
        if STACK_SIGNAL is None or not procfs.sleeps_with_handler(pid, STACK_SIGNAL):
            return ""
        with contextlib.suppress(OSError), open(self._workers_path, errors="replace") as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, STACK_SIGNAL)
            text, deadline = "", time.monotonic() + _WORKER_PATIENCE
            while " in _worker_loop" not in text and time.monotonic() < deadline:
                time.sleep(0.005)
                text += file.read()
            return text
        return ""

    def catches_sigterm(self) -> bool:
        return self._owns(signal.SIGTERM)

    def got_sigterm(self) -> bool:
        """Whether any of the `ENDINGS` has come."""
        return self.received() is not None

    def received(self) -> signal.Signals | None:
        for number, descriptor in list(self._ending_files.items()):
            try:
                if os.fstat(descriptor).st_size:
                    if (request := self._requests.get(number)) is not None:
                        request.copy_from(descriptor)
                    return signal.Signals(number)
            except OSError:  # suppress() would double the cost of each look
                continue
        return None

    def stop_dumping(self) -> None:
        """faulthandler can crash on the frames of a thread that runs, such as a hook's."""
        for number in self._ending_files:
            if self._owns(number) and number not in self._requests:
                _set_alarm_as_handler(number)
                self._handlers[number] = get_handler(number)

    def die(self) -> NoReturn:
        """End as the process would have without safedist."""
        number = self.received() or signal.SIGTERM
        set_handler(number, None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        os.kill(os.getpid(), number)
        os._exit(128 + number)

    def uninstall(self) -> None:
        self._undo_patches()
        if self._owns(signal.SIGSEGV):
            faulthandler.disable()
        handlers, self._handlers = self._handlers, {}
        is_chained = False
        for number, handler in handlers.items():
            if number != signal.SIGSEGV and get_handler(number) == handler:
                faulthandler.unregister(number)
                set_handler(number, None)
                if (request := self._requests.get(number)) is not None:
                    request.hand_to_faulthandler(number)
            else:
                is_chained |= bool(get_handler(number))
        # A handler that was installed over ours may chain to it, and so write to these files.
        if not is_chained:
            for descriptor in (self._fault_file, *self._ending_files.values()):
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        self._fault_file, self._ending_files, self._requests = -1, {}, {}

    def _register(self, number: int, descriptor: int, chain: bool) -> None:
        faulthandler.register(number, descriptor, chain=chain)
        self._handlers[number] = get_handler(number)

    def _owns(self, number: int) -> bool:
        return number in self._handlers and get_handler(number) == self._handlers[number]

    def _register_for_script(self, original: _Function) -> _Function:
        """faulthandler has one slot for each signal, so the script's call would spoil ours."""

        def register(
            signum: int,
            file: Any = None,
            all_threads: bool = True,
            chain: bool = False,
            **more: Any,
        ) -> None:
            if chain and signum in self._ending_files and self._owns(signum):
                self._requests[signum] = _DumpRequest(file, all_threads)
                return
            if signum in self._handlers and signum != signal.SIGSEGV:
                self._give_up(signum)
            original(signum, file, all_threads, chain, **more)

        return register

    def _unregister_for_script(self, original: _Function) -> _Function:
        def unregister(signum: int) -> bool:
            if signum in self._handlers and signum != signal.SIGSEGV:
                return self._requests.pop(signum, None) is not None
            return bool(original(signum))

        return unregister

    def _give_up(self, number: int) -> None:
        """Leave the slot empty, and the handler as it would be without safedist."""
        handler = None if self._owns(number) else get_handler(number)
        del self._handlers[number]
        self._requests.pop(number, None)
        faulthandler.unregister(number)
        set_handler(number, handler)

    def _start_process(self, original: _Function) -> _Function:
        """A worker that is spawned, or comes from a fork server, inherits nothing from the rank."""

        def start(process: Any) -> Any:
            target = getattr(process, "_target", None)
            if self._handlers and target and is_starting_loader_worker(sys._getframe()):
                process._target = functools.partial(_run_worker, self._workers_path, target)
            return original(process)

        return start


class _DumpRequest:
    """The script wants its stacks in `file` on a signal, and then to be ended by it."""

    def __init__(self, file: Any, all_threads: bool) -> None:
        self._file, self._all_threads = sys.stderr if file is None else file, all_threads
        self._descriptor = file if isinstance(file, int) else self._file.fileno()
        self._copied = 0

    def copy_from(self, dump: int) -> None:
        text = os.pread(dump, os.fstat(dump).st_size, self._copied)
        self._copied += len(text)
        with contextlib.suppress(OSError):
            os.write(self._descriptor, text)

    def hand_to_faulthandler(self, number: int) -> None:
        with contextlib.suppress(ValueError):  # the script has closed the file
            faulthandler.register(number, self._file, self._all_threads, chain=True)


def _run_worker(path: str, target: _Function, *args: Any, **kwargs: Any) -> None:
    _offer_stack(path)
    target(*args, **kwargs)


def _offer_stack(path: str) -> None:
    if STACK_SIGNAL is not None and _is_free(STACK_SIGNAL):
        with contextlib.suppress(OSError):
            faulthandler.register(STACK_SIGNAL, _open_log(path), all_threads=False)


def _open_log(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)


def _is_free(number: int) -> bool:
    if get_handler(number):
        return False
    # faulthandler may still believe that a handler which has since been replaced is in place.
    faulthandler.unregister(number)
    set_handler(number, None)
    return True


def _set_alarm_as_handler(number: int) -> None:
    """Unlike SIG_IGN, a handler is not inherited by a program that the process starts."""
    set_handler(number, ctypes.cast(ctypes.CDLL(None).alarm, ctypes.c_void_p))


def ignore_alarm() -> None:
    if not get_handler(signal.SIGALRM):
        set_handler(signal.SIGALRM, int(signal.SIG_IGN))
