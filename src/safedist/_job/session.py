"""One rank's part in one job: the parts, put together and taken apart."""

from __future__ import annotations

import functools
import os
import sys
import threading
from datetime import timedelta
from typing import Callable

from .._base.background import Background
from .._base.log import log
from .._base.settings import Settings, variable
from .._base.timing import SHORTEST_WINDOW, notice_after
from .._core.evidence import signs
from .._core.evidence.signs import Sign
from .._core.snapshot import Announcement, Phase, Snapshot
from .._findings.idle.probe import Idleness
from .._findings.machine.describe_signs import describe_sign
from .._findings.machine.probe import MachineEvidence
from .._findings.machine.probe_gpu_memory import GpuMemory
from .._findings.notice import shortage
from .._findings.obstacles.probe import ObstacleFinder
from .._findings.pace.probe import OwnPace, Sampler
from .._findings.report import Report
from .._findings.training.probe import TrainingProbe
from .._findings.training.rules import RULES as TRAINING_RULES
from .._record.calls import group_patches, native
from .._record.calls.patches import record_collectives
from .._record.calls.recorder import Recorder
from .._record.calls.steps import Steps
from .._record.observer import Observer
from .._record.rest import RestMeter
from .._record.signals.handlers import Signals
from .._record.signals.stop_signals import stop_signals
from .._system.boxes.blackbox import BlackBox
from .._system.boxes.folder import NodeFolder
from .._system.boxes.idle_neighbours import IdleNeighbours
from .._system.boxes.neighbours import Neighbours
from .._system.proc import procfs
from .._system.python import sources
from .._system.torch import cuda, stores
from .._system.torch.patching import Patches
from .exit_hooks import ExitHooks
from .job import Job
from .lifecycle import Lifecycle
from .report_context import ReportContext
from .sinks import files
from .sinks.agent_files import WorkerInfo, claim_launcher_files, release_launcher_files
from .sinks.alerts import Alerts
from .sinks.closing import Closing
from .sinks.publisher import Publisher
from .start.backend import gpu_for_barrier
from .start.connect import Connection
from .start.membership import Membership, facts_of
from .stay import Stay
from .watchdog.abort import Aborter
from .watchdog.checks import Checks
from .watchdog.exchange import Exchange
from .watchdog.local import LocalJudge
from .watchdog.notices import Notices
from .watchdog.policy import EndingPolicy
from .watchdog.release import Releaser
from .watchdog.reporter import Dumps, Reporter
from .watchdog.schedule import RoundSchedule
from .watchdog.sign_off import NEW_JOB, SHUTDOWN, SignOff, free_port
from .watchdog.status import StatusServer
from .watchdog.watchdog import Watchdog


class Session:
    """Owns every part and every patch, and hands each part only the others that it uses.

    It is made on the script's thread. The watchdog's may be the one that closes it.
    """

    def __init__(
        self,
        job: Job,
        settings: Settings,
        member: Membership,
        connection: Connection,
        gpu: int | None,
    ) -> None:
        self.job, self.settings, self.member, self._gpu = job, settings, member, gpu
        self.connection: Connection | None = connection
        self.client = connection.client
        if not connection.is_private:
            self.client.close()
        self.on_close: Callable[[Session], None] = lambda session: None
        #: Each is called once, when the script leaves its group or ends.
        self.on_leaving: list[Callable[[], None]] = []
        self._patches, self._closing = Patches(), threading.Lock()
        self._folder = NodeFolder(member.token, settings.host)
        self._background = sources.reader = Background()
        self._store_ports = [member.store_port, *stores.likely_ports_of(connection.store)]
        self.publisher = Publisher(
            job.rank, member.report_folder, self._folder, member.agent, self._background
        )
        self._build_record()
        self._build_probes()
        self._build_exchange()
        self._build_watchdog()
        self._start()

    @property
    def has_group(self) -> bool:
        return self.recorder.active

    def patch_torch(self, margin: float) -> timedelta:
        """Patch torch, and return the timeout to give it, which the patches know by identity."""
        patches, default = self._patches, timedelta(seconds=self.settings.timeout + margin)
        with log.guard("watch torch's collectives"):
            record_collectives(patches, self.recorder, self.steps)
        with log.guard("follow the training"):
            self._training.patch(patches)
        with log.guard("give new groups the job's timeout"):
            group_patches.govern_groups(patches, self.recorder, default, margin)
            if variable(os.environ, "SAFEDIST_TIMEOUT"):
                group_patches.keep_timeout(patches, self.recorder, default)
        group_patches.around_destroy(
            patches, self._begin_teardown, self.leave_group, self._free_port
        )
        if cuda.has_nccl():
            cuda.steer_barriers(patches, self.gpu_for_barrier)
            self.observer.gpu_reads.own_streams.follow(patches)
        if self._gpu is not None and cuda.synchronize_holds_gil():
            cuda.release_gil_in_synchronize(patches)
        return default

    def leave_group(self) -> None:
        """Sign off and undo torch's patches. The threads stay while other ranks may need them."""
        self._tell_of_leaving()
        if self.has_group:
            with log.guard("tell the other ranks that this one has left"):
                self.lifecycle.leave_group(Phase.LEFT)
            self.recorder.active = False
            self.lifecycle.closes_when_unneeded = sys.exc_info()[1] is None
            self._patches.undo()
            release_launcher_files()

    def shut_down(self) -> None:
        """Undo every patch. The threads stay only where other ranks still need this one."""
        self.leave_group()
        self.exit_hooks.unpatch()
        stop_signals.reset()
        self._signals.uninstall()
        self.lifecycle.closes_when_unneeded = True
        if self._sign_off.finish(SHUTDOWN):
            self._close()

    def close_for_reinit(self) -> None:
        """End now, because this process is joining another job."""
        self.leave_group()
        self._sign_off.finish(NEW_JOB)
        self._close()

    def disown(self) -> None:
        """Undo the patches and the signal handlers in a forked child, which is no rank."""
        self.recorder.active = False
        self._signals.uninstall()
        self._patches.undo()
        self.exit_hooks.cancel()

    def lasting_notices(self) -> list[str]:
        """The kinds of those that put the job's results in doubt."""
        return self._closing_line.kinds()

    def _tell_of_leaving(self) -> None:
        while self.on_leaving:
            with log.guard("end the threads for a stop and a rescue"):
                self.on_leaving.pop()()

    def _build_record(self) -> None:
        """Build the parts that write down what this rank does. None of them calls the store."""
        job, member, folder = self.job, self.member, self._folder
        facts = facts_of(job, member.launcher)
        identity = Snapshot(job.rank, self.settings.host, os.getpid(), facts=facts)
        identity.stall_timeout = self.settings.stall_timeout
        self._signals = signals = Signals()
        self.shields = signals.shields
        self.recorder = recorder = Recorder(self._open_box(identity), job.rank, job.world_size)
        self._background.while_waiting = folder.while_waiting = recorder.box.beat
        self.steps = steps = Steps(recorder)
        others = set(member.ranks_on_host) - {job.rank}
        self._neighbours = Neighbours(folder, others, self._store_ports, member.agent is not None)
        obstacles = ObstacleFinder(signals)
        is_regrouping = self.publisher.agent_files.is_regrouping
        self.observer = Observer(identity, recorder, steps, signals, obstacles, is_regrouping)
        follow_cpp = functools.partial(native.follow, recorder, steps)
        recorder.groups.on_new_group += [follow_cpp, self.observer.add_group]
        self.gpu_for_barrier = functools.partial(
            gpu_for_barrier, recorder, job.local_rank, self._gpu
        )

    def _open_box(self, identity: Snapshot) -> BlackBox:
        """Open the box and the signals' files. If the folder cannot be written, use memory."""
        # What another process needs to read the box, once this one is dead.
        header = {
            "snapshot": identity,
            "world_size": self.job.world_size,
            "report_folder": self.member.report_folder,
            "pid_space": procfs.pid_space(),
            "started": procfs.started_at(),
            "oom": procfs.oom_counter(),
            "main_thread": threading.main_thread().ident,
            "error_file": self.publisher.error_file,
        }
        try:
            self._folder.create()
            box = BlackBox(self._folder.stem(identity.rank) + ".box", header)
            self._signals.install(self._folder.stem(identity.rank))
        except OSError as error:
            log.trouble(f"keep a black box in {os.environ.get('TMPDIR', 'the temp folder')}", error)
            return BlackBox(None, header)
        return box

    def _build_probes(self) -> None:
        """Build the probes of the host, of pace, of idleness, of rest and of training."""
        recorder, steps, observer = self.recorder, self.steps, self.observer
        job, settings = self.job, self.settings
        self._machine = MachineEvidence(
            observer=observer,
            neighbours=self._neighbours,
            recorder=recorder,
            background=self._background,
            world_size=job.world_size,
            first_gpu=self._gpu,
            follows_host=job.rank in self.member.ranks_on_host[:2],  # two, since one may die
            report_root=settings.report_root,
        )
        window = max(notice_after(settings.timeout), SHORTEST_WINDOW)
        self.sampler = Sampler(recorder, steps, window, observer.trainer)
        self.idleness = Idleness(
            recorder,
            steps,
            observer=observer,
            usual_step=self.sampler.timeline.usual_step,
            is_gpu_busy=self._machine.is_gpu_busy,
            store_ports=self._store_ports,
            window=window,
            stall_timeout=settings.stall_timeout,
        )
        self._rest = RestMeter(
            observer.script_at_rest,
            observer.stage,
            self._neighbours.pids,
            self._signals.loader_workers,
            self._store_ports,
        )
        self._training = TrainingProbe(
            recorder, steps, observer, TRAINING_RULES.keys() - settings.quiet
        )
        probes = self.sampler, self.idleness, self._rest, self._training, GpuMemory(recorder, steps)
        observer.probes += [probe.add_to for probe in probes]
        self._machine.on_shortage = self._warn_of_shortage

    def _build_exchange(self) -> None:
        """Build the parts that call the store."""
        job, member, client, machine = self.job, self.member, self.client, self._machine
        observer, neighbours, recorder = self.observer, self._neighbours, self.recorder
        self._policy = EndingPolicy(self.settings.abort)
        self._exchange = exchange = Exchange(
            client, job.world_size, observer, neighbours, self._policy.may_abort
        )
        self._sign_off = SignOff(
            exchange, machine.final_state, member.hosts_store, member.several_agents
        )
        self._pace = OwnPace(self.sampler, recorder, observer.status)
        self._status = StatusServer(
            exchange, member, observer, neighbours, recorder.box, self.steps, self._pace.summary
        )
        self._alerts = Alerts(self.publisher, self.settings, client, self._background)
        self.hooks = self._alerts.hooks
        self.publisher.on_report = self._alerts.tell_of_failure
        exchange.on_idle, exchange.on_status_request = self._check, self._status.answer
        exchange.before_snapshot, exchange.look_further = machine.refresh, machine.with_nccls_view

    def _build_watchdog(self) -> None:
        """Build the parts that act on verdicts."""
        observer, neighbours, exchange = self.observer, self._neighbours, self._exchange
        publisher, policy, sign_off = self.publisher, self._policy, self._sign_off
        timeout, client, pass_on = self.settings.timeout, self.client, self._alerts.tell_of_notice
        dumps = Dumps(publisher, neighbours, self.recorder.groups, self._background)
        self._closing_line = closing = Closing(publisher, self._background)
        context = ReportContext(
            self.job.rank, self.member, client, publisher.agent_files, closing.summaries
        )
        quiet = self.settings.quiet
        self._notices = notices = Notices(
            publisher, timeout, policy.may_abort, context.warnings, client.clock, pass_on, quiet
        )
        notices.on_told = closing.keep
        self.reporter = Reporter(publisher, dumps, observer, exchange, policy, context.annotate)
        self._checks = Checks(
            client=client,
            recorder=self.recorder,
            status=observer.status,
            own_pace=self._pace,
            training=self._training,
            quiet=quiet,
            notices=notices,
            reporter=self.reporter,
            request_round=exchange.request_round,
        )
        self._aborter = Aborter(
            signals=self._signals,
            observer=observer,
            neighbours=neighbours,
            sign_off=sign_off,
            hooks=self._alerts.hooks,
            dumps=dumps,
            publisher=publisher,
            wait_for_alerts=self._alerts.wait,
            remove_black_box=self._remove_box,
            tell_of_end=self.reporter.tell_of_end,
        )
        releaser = Releaser(self.recorder, self._background, self._store_ports)
        local_judge = LocalJudge(
            exchange=exchange,
            observer=observer,
            neighbours=neighbours,
            policy=policy,
            notices=notices,
            reporter=self.reporter,
            node_folder=self._folder.path,
            store_hosts=self.member.store_hosts,
        )
        self._watchdog = Watchdog(
            observer=observer,
            neighbours=neighbours,
            signals=self._signals,
            exchange=exchange,
            local_judge=local_judge,
            schedule=RoundSchedule(self.job.world_size, client.is_append_only, timeout),
            policy=policy,
            rest=self._rest,
            idleness=self.idleness,
            releaser=releaser,
            notices=notices,
            reporter=self.reporter,
            sign_off=sign_off,
            aborter=self._aborter,
            on_unneeded=self._close_when_unneeded,
        )
        stay = Stay(
            rank=self.job.rank,
            sign_off=sign_off,
            reporter=self.reporter,
            policy=policy,
            timeout=self.job.timeouts.exit_barrier.total_seconds(),
            close_groups=releaser.close_unused_groups,
            idle_neighbours=IdleNeighbours(self._neighbours, self._store_ports),
        )
        self.lifecycle = Lifecycle(
            observer=observer,
            exchange=exchange,
            sign_off=sign_off,
            reporter=self.reporter,
            policy=policy,
            aborter=self._aborter,
            releaser=releaser,
            stay=stay,
            compare_once_more=self._checks.finish,
            run_hooks=self._run_hooks,
            flush_files=self._alerts.hooks.flush,
            busy_child=self._rest.busy_child,
        )
        exchange.on_result = self._watchdog.deliver
        exchange.has_report = lambda: self.reporter.has_failed
        observer.on_backend_failure = self.reporter.hold_back_torchs_abort
        self.recorder.on_error = self.lifecycle.on_call_error
        self.recorder.on_unrecorded_error = releaser.word_as_timeout

    def _start(self) -> None:
        job, member, settings, folder = self.job, self.member, self.settings, self._folder
        self.exit_hooks = ExitHooks(
            self.lifecycle, self.recorder, self._close, self._before_hard_exit
        )
        self.publisher.agent_files.announce_worker(
            WorkerInfo(
                job.rank,
                job.world_size,
                member.token,
                settings.timeout,
                member.report_folder,
                folder.stem(job.rank) if folder.path else "",
                settings.hook_timeout,
                settings.stall_timeout or 0.0,
            )
        )
        if self.publisher.agent_files.folder or self.publisher.error_file:
            claim_launcher_files()
        self._exchange.start()
        self._watchdog.start()
        self._machine.start()
        self.sampler.start()
        self.idleness.start()
        self._background.submit(folder.sweep)
        if files.is_restart(member.report_folder):
            self._training.checkpoints.note_restart()
            self._background.submit(self._recall_save)
        if job.rank in member.ranks_on_host[:2]:  # two, since one may be frozen
            self._status.open(folder.path, settings.report_root)

    def _recall_save(self) -> None:
        if (saved := files.save_before(self.member.report_folder)) is not None:
            self._training.checkpoints.recall(saved)

    def _check(self) -> None:
        """Make the periodic store calls, whenever the exchange has nothing else to do."""
        status = self.observer.status
        if status.can_wait and status.stall_timeout:
            self.idleness.note_ends(self._sign_off.count_ended())
        self._sign_off.step()
        self._checks.step()

    def tell_node(self, said: Announcement) -> None:
        if not self.reporter.has_failed:
            self._notices.tell(said)

    def _warn_of_shortage(self, sign: Sign) -> None:
        if sign.kind == signs.MEMORY:
            self.publisher.agent_files.put_memory_warning(describe_sign(sign))
        self.tell_node(shortage(self.settings.host, sign))

    def _run_hooks(self, report: Report) -> None:
        # torchrun's @record has by now put the echo in the error file.
        self.publisher.write_error_file(report, self.job.rank, self.publisher.error_file)
        if self._policy.ending_since is None:
            self._alerts.hooks.run(report)
        else:
            self._aborter.run_hooks(report)

    def _begin_teardown(self) -> None:
        """Called before destroy_process_group, in which a device's unfinished calls may block."""
        self._tell_of_leaving()
        if not self.recorder.groups.has_device_group():
            self.leave_group()
        elif self.has_group:
            with log.guard("tell the other ranks that this one is leaving"):
                self.lifecycle.leave_group(Phase.LEAVING)

    def _free_port(self) -> None:
        # The wait would cost the script of a failed job the time before its launcher's signal.
        may_wait = self.lifecycle.closes_when_unneeded and not self._is_ended_on_device()
        if (connection := self.connection) is not None and may_wait:
            with log.guard("free the store's port"):
                free_port(connection, self._sign_off, self.member.hosts_store)

    def _is_ended_on_device(self) -> bool:
        """Whether the job has failed, and torch's abort leaves no script that could begin anew."""
        groups = self.recorder.groups.all()
        return self.reporter.has_failed and any(g.traits.aborts_after_error for g in groups)

    def _finish_alerts(self) -> None:
        """Run the job's `once` hooks, even after a caught error: the other ranks count on that."""
        with log.guard("send the alerts"):
            if self.reporter.has_failed and self.reporter.report is not None:
                self._alerts.hooks.run(self.reporter.report, only_once_hooks=True)
            self._alerts.wait()
        if not self.reporter.has_failed:
            with log.guard("repeat the notices"):
                self._closing_line.tell(self._training.first_step_time)

    def _remove_box(self) -> None:
        self.observer.snapshot()  # neighbours that have the box open can still read this
        self.recorder.box.remove()
        self._folder.leave(self.job.rank)

    def _before_hard_exit(self) -> None:
        self._finish_alerts()
        self._remove_box()

    def _close_when_unneeded(self) -> None:
        if (connection := self.connection) is not None and self.lifecycle.closes_when_unneeded:
            connection.store = None
            if self._sign_off.is_settled:
                self._close()

    def _close(self) -> None:
        if not self._closing.acquire(blocking=False):
            self._watchdog.stop()  # its thread may be the one that is closing
            return
        self.recorder.active = False
        self._tell_of_leaving()
        self._exchange.stop()
        self.sampler.stop()
        self.idleness.stop()
        self._machine.stop()
        self._status.close()
        self._watchdog.stop()
        if self._signals.got_sigterm():
            self._aborter.terminate(self.reporter.report)
        self._finish_alerts()
        self._signals.uninstall()
        self.publisher.await_files()
        self._background.stop()
        with log.guard("remove the black box"):
            self._remove_box()
        self._neighbours.close()
        self.client.close()
        self._patches.undo()
        self.exit_hooks.cancel()
        self.connection = self.hooks.rescue = None
        self.on_close(self)
