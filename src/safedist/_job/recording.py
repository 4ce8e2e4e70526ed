"""The parts of a session that record what this rank does, and probe it and its host."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any, Collection

from .._base.background import Background
from .._base.log import log
from .._base.settings import Settings
from .._base.timing import SHORTEST_WINDOW, notice_after
from .._core.snapshot import Snapshot
from .._findings.idle.probe import Idleness
from .._findings.machine.probe import MachineEvidence
from .._findings.obstacles.probe import ObstacleFinder
from .._findings.pace.probe import OwnPace, Sampler
from .._record.calls import native
from .._record.calls.recorder import Recorder
from .._record.calls.steps import Steps
from .._record.observer import Observer
from .._record.signals.handlers import Signals
from .._system.boxes.blackbox import BlackBox
from .._system.boxes.folder import NodeFolder
from .._system.boxes.neighbours import Neighbours
from .._system.proc import procfs
from .job import Job
from .sinks.publisher import Publisher
from .start.membership import Membership, facts_of


class Recording:
    """Owns the black box, the recorder, the observer and the probes. None of them calls the store.

    It is made on the script's thread, and the probes' threads run from `start` to `stop`.
    """

    def __init__(
        self,
        *,
        job: Job,
        settings: Settings,
        member: Membership,
        gpu: int | None,
        folder: NodeFolder,
        publisher: Publisher,
        background: Background,
        store_ports: Collection[int],
    ) -> None:
        self._rank, self._folder = job.rank, folder
        facts = facts_of(job, member.launcher)
        identity = Snapshot(job.rank, settings.host, os.getpid(), facts=facts)
        identity.stall_timeout = settings.stall_timeout
        self.signals = Signals()
        header = _box_header(identity, job.world_size, member.report_folder, publisher.error_file)
        self.recorder = recorder = Recorder(self._open_black_box(header), job.rank, job.world_size)
        background.while_waiting = folder.while_waiting = recorder.box.beat
        self.steps = Steps(recorder)
        obstacles = ObstacleFinder(self.signals.stack_of_worker)
        self.observer = Observer(
            identity,
            recorder,
            self.steps,
            self.signals,
            obstacles,
            publisher.agent_files.is_regrouping,
        )
        follow_cpp = functools.partial(native.follow, recorder, self.steps)
        recorder.groups.on_new_group += [follow_cpp, self.observer.add_group]
        self.neighbours = Neighbours(folder, set(member.ranks_on_host) - {job.rank})
        self.machine = MachineEvidence(
            observer=self.observer,
            neighbours=self.neighbours,
            recorder=recorder,
            background=background,
            world_size=job.world_size,
            first_gpu=gpu,
            follows_host=job.rank in member.ranks_on_host[:2],  # two, since one may die
            report_root=settings.report_root,
        )
        self._build_samplers(settings, store_ports)

    def start(self) -> None:
        self.machine.start()
        self._sampler.start()
        self._idleness.start()

    def stop(self) -> None:
        self._sampler.stop()
        self._idleness.stop()
        self.machine.stop()

    def remove_black_box(self) -> None:
        self.observer.snapshot()  # neighbours that have the box open can still read this
        self.recorder.box.remove()
        self._folder.leave(self._rank)

    def _open_black_box(self, header: dict[str, Any]) -> BlackBox:
        """Open the box and the signals' files. If the folder cannot be written, use memory."""
        folder = self._folder
        try:
            folder.create()
            box = BlackBox(folder.stem(self._rank) + ".box", header)
            self.signals.install(folder.stem(self._rank))
        except OSError as error:
            log.trouble(f"keep a black box in {os.environ.get('TMPDIR', 'the temp folder')}", error)
            return BlackBox(None, header)
        return box

    def _build_samplers(self, settings: Settings, store_ports: Collection[int]) -> None:
        """Build the probes of pace and idleness, and give the observer their findings."""
        recorder, steps, observer = self.recorder, self.steps, self.observer
        window = max(notice_after(settings.timeout), SHORTEST_WINDOW)
        self._sampler = Sampler(recorder, steps, window, observer.trainer)
        self._idleness = Idleness(
            recorder,
            steps,
            trainer=observer.trainer,
            is_waiting=observer.is_waiting,
            seconds_standing_still=lambda: observer.seconds_standing_still,
            is_gpu_busy=self.machine.is_gpu_busy,
            store_ports=store_ports,
            window=window,
            stall_timeout=settings.stall_timeout,
        )
        observer.usual_step = lambda: round(self._sampler.timeline.usual_step(), 3)
        observer.step_time = self._sampler.timeline.step_time
        observer.seconds_idle = self._idleness.seconds
        observer.seconds_quiet = self._idleness.seconds_quiet
        self.own_pace = OwnPace(self._sampler, recorder, observer.status)


def _box_header(
    identity: Snapshot, world_size: int, report_folder: str, error_file: str
) -> dict[str, Any]:
    """What another process needs to read the box, once this one is dead."""
    return {
        "snapshot": identity,
        "world_size": world_size,
        "report_folder": report_folder,
        "pid_space": procfs.pid_space(),
        "started": procfs.started_at(),
        "oom": procfs.oom_counter(),
        "main_thread": threading.main_thread().ident,
        "error_file": error_file,
    }
