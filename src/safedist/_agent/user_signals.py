"""SIGUSR1 and SIGUSR2, which a scheduler sends to the launcher and means for the script."""

from __future__ import annotations

import os
import signal
from typing import Callable


def relay_user_signals(send: Callable[[int], None]) -> None:
    """By default either signal ends the agent, and its ranks train on as orphans."""
    # The workers inherit a signal that is ignored, which a handler here would undo.
    numbers = [n for n in (signal.SIGUSR1, signal.SIGUSR2) if signal.getsignal(n) == signal.SIG_DFL]

    def restore_defaults() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    for number in numbers:
        signal.signal(number, lambda received, frame: send(received))
    os.register_at_fork(after_in_child=restore_defaults)  # with --run_path a worker may be a fork
