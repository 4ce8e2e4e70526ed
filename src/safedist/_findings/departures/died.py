"""Ranks whose process, GPU or host has gone without an exception."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection

from ..._base.ranks import name_ranks
from ..._base.text import plural
from ..._core.snapshot import OWN_DEVICE, Phase, Presence
from .. import kinds
from ..case import Case
from ..finding import Fault, Finding, Words, while_waited
from .exited import left_while_awaited
from .stopped import advice_on_signal

_CHECK_KILL = (
    "The usual cause is the out-of-memory killer: look at `dmesg` or the scheduler's log on {host}."
)
NATIVE_FAILURES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")


@dataclass(frozen=True)
class Died(Fault):
    """The ranks' processes are gone, and they raised nothing."""

    kind = kinds.RANK_DIED
    waiters: Collection[int]

    @classmethod
    def find(cls, case: Case) -> Finding | None:
        dead = [s for s in case.others if s.presence == Presence.DEAD and s.phase == Phase.RUNNING]
        if case.terminated:
            dead = dead or [s for s in case.others if s.died_after_leaving]
            # The same signal would have ended the others without a trace.
            dead = [s for s in dead if s.notes_sigterm]
        if not dead:
            return None
        waiters = case.waiters_on(dead)
        return cls(dead, waiters) if case.victims or case.terminated or waiters else None

    def words(self) -> Words:
        culprits, first = self.culprits, self.ranks[0]
        how = f"died of {first.signal}" if first.signal else "died without an exception"
        kills = first.clues.oom_kills
        if first.signal in NATIVE_FAILURES:
            advice = (
                f"Native code failed on rank {first.rank}. Look at the line shown, and at what "
                "that rank printed last."
            )
        elif first.signal == "SIGHUP":
            advice = advice_on_signal(first.signal)
        elif first.signal not in ("", "SIGKILL"):  # the out-of-memory killer sends no other
            advice = (
                f"Find out what sent it {first.signal}: read its output and the scheduler's log."
            )
        elif kills:
            advice = (
                f"Its cgroup has counted {plural(kills, 'out-of-memory kill')} since the "
                "job began. Ask for more host memory, or use fewer DataLoader workers."
            )
        elif kills == 0:
            start = "A" if first.signal else "Either native code called exit, or a"
            advice = (
                f"Its cgroup has counted no out-of-memory kill. {start} person or a program "
                f"killed it: look at what rank {first.rank} printed last, and at the scheduler's "
                f"log on {first.host}."
            )
        else:
            advice = "It was killed without warning. " + _CHECK_KILL.format(host=first.host)
        return Words(f"{name_ranks(culprits, how)}{while_waited(self.waiters, culprits)}", advice)


@dataclass(frozen=True)
class DeviceFailed(Fault):
    """torch found an error on the ranks' own GPUs."""

    kind = kinds.RANK_DIED
    waiters: Collection[int]

    @classmethod
    def find(cls, case: Case) -> Finding | None:
        failed = [s for s in case.victims if s.error and s.error.echo == OWN_DEVICE]
        if not failed or case.silent or left_while_awaited(case):
            return None
        return cls(failed, case.waiters_on(failed))

    def words(self) -> Words:
        culprits, first = self.culprits, self.ranks[0]
        summary = f"torch found an error on the GPU of {name_ranks(culprits)}"
        summary += while_waited(self.waiters, culprits)
        advice = (
            f"NCCL has reported no fault of the network. Look for a CUDA error on "
            f"{first.clues.gpu or 'the GPU'} in what rank {first.rank} printed last. "
            "CUDA_LAUNCH_BLOCKING=1 shows the line that launched the kernel."
        )
        return Words(summary, advice)


@dataclass(frozen=True)
class Vanished(Fault):
    """The ranks share a host that is silent, and connections have closed."""

    kind = kinds.RANK_DIED
    waiters: Collection[int]

    @classmethod
    def find(cls, case: Case) -> Finding | None:
        """Silence and a closed connection are a death, unless several hosts could be the one."""
        if "closed" in case.echoes and len({s.host for s in case.silent}) == 1:
            return cls(case.silent, case.waiters_on(case.silent))
        return None

    def words(self) -> Words:
        culprits, host = self.culprits, self.ranks[0].host
        summary = (
            f"{name_ranks(culprits)} died or went off the "
            f"network{while_waited(self.waiters, culprits)}"
        )
        advice = f"Connections to {host} closed and it no longer answers. "
        return Words(summary, advice + _CHECK_KILL.format(host=host))


@dataclass(frozen=True)
class StoreHostDied(Fault):
    """The store went away, and one rank would have taken it along."""

    kind = kinds.RANK_DIED

    @classmethod
    def find(cls, case: Case) -> Finding | None:
        if not case.lost_store or len(case.lost_store.hosts) != 1:
            return None
        (host,) = (case.ranks[rank] for rank in case.lost_store.hosts)
        return cls([host]) if host.presence == Presence.UNSEEN else None

    def words(self) -> Words:
        host = self.ranks[0]
        summary = f"rank {host.rank} seems to have died: the store on its node is gone too"
        advice = f"Read rank {host.rank}'s log. " + _CHECK_KILL.format(host="its node")
        return Words(summary, advice)
