"""Waits for the script to import torch, and then puts safedist's stand-ins in place.

Every Python that a job starts runs this, also old ones that have no safedist. So it imports next
to nothing, and leaves neither its folder on sys.path nor its name in sys.modules.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _AfterTorch:
    def __init__(self) -> None:
        self._is_searching = False
        try:
            self._started_in = os.getcwd()
        except OSError:
            self._started_in = ""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch" or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: "Any") -> None:
        execute = loader.exec_module

        def exec_module(module: "Any") -> None:
            loader.exec_module = execute
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._protect()

        loader.exec_module = exec_module

    def _protect(self) -> None:
        try:
            is_first_import = "safedist" not in sys.modules
            from safedist._base import settings as _settings

            if is_first_import and self._started_in:
                _settings.STARTED_IN = self._started_in
            from safedist._job.attach import protection

            protection.install(for_good=True)
        except Exception as error:
            reason = type(error).__name__ + ": " + str(error)
            sys.stderr.write("safedist: " + sys.executable + " is not protected (" + reason + ")\n")


def _offer_stacks() -> None:
    """For the agent's report on a worker that hangs before init. It asks only as the job ends."""
    folder = os.environ.get("SAFEDIST_MAILBOX")
    if folder and "SAFEDIST_RANK_PID" not in os.environ:
        try:
            descriptor = os.open(os.path.join(folder, "stacks"), os.O_WRONLY | os.O_APPEND)
            import faulthandler

            faulthandler.register(__import__("_signal").SIGRTMIN + 10, descriptor)
        except Exception:
            pass  # without a stall timeout there is no such file


def _step_aside() -> None:
    """Run the sitecustomize that this one hides. If there is none, Python ignores the error."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    del sys.modules[__name__]
    __import__(__name__)


sys.meta_path.insert(0, _AfterTorch())
_offer_stacks()
_step_aside()
