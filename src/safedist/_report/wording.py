"""The words of each verdict: what happened, and what to try."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Mapping, Sequence

from .._diagnose import findings
from .._diagnose.findings import numbers
from .._diagnose.long_waits import LongWait
from .._durations import format_duration
from .._frames import name_place
from .._ranks import name_ranks
from .._state.snapshot import (
    DEAD,
    END_OF_MAIN_FIRST,
    EXITED,
    MAIN_FIRST,
    TIMED_BARRIER,
    Snapshot,
    Wait,
)
from .._text import plural, shorten
from .wording_mistakes import advice_on
from .wording_nodes import advice_on_signal
from .wording_obstacles import advice_on_cycle, advice_on_holdup, summary_of_cycle

CHECK_TRANSPORT = (
    "Start `python -m safedist doctor` in place of your script, with the same launcher: it finds "
    "the hosts or GPUs at fault, and tries NCCL_P2P_DISABLE=1 and other fixes. The usual causes "
    "are a firewall, NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, peer-to-peer and /dev/shm."
)
_CHECK_KILL = (
    "The usual cause is the out-of-memory killer: look at `dmesg` or the scheduler's log on {host}."
)
_NATIVE_FAILURES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
_STORE_LOST = (
    " The store was out of reach, so only this node's ranks were seen: read the others' logs."
)


@dataclass(frozen=True)
class Words:
    """What a report says of one finding."""

    summary: str
    advice: str
    #: Lines that follow those on who was where, and the ranks from whose calls they are made.
    evidence: Sequence[str] = ()
    witnesses: Sequence[int] = ()


def crashed(found: findings.Crashed) -> Words:
    culprits, first = found.culprits, found.ranks[0]
    headline = shorten(first.error.headline.partition("\n")[0], 160) if first.error else "an error"
    advice = advice_on(found.mistake) or (
        f"Fix the exception on rank {first.rank}; the full report has its traceback."
    )
    if len(culprits) < found.world_size:
        advice += " Connection errors on other ranks are only a result of this crash."
    summary = f"{name_ranks(culprits)} crashed with {headline}"
    return Words(summary, advice)


def died(found: findings.Died) -> Words:
    culprits, first = found.culprits, found.ranks[0]
    how = f"died of {first.signal}" if first.signal else "died without an exception"
    kills = first.clues.get("oom_kills")
    if first.signal in _NATIVE_FAILURES:
        advice = (
            f"Native code failed on rank {first.rank}. Look at the line shown, and at what that "
            "rank printed last."
        )
    elif first.signal == "SIGHUP":
        advice = advice_on_signal(first.signal)
    elif first.signal not in ("", "SIGKILL"):  # the out-of-memory killer sends no other
        advice = f"Find out what sent it {first.signal}: read its output and the scheduler's log."
    elif kills:
        advice = (
            f"Its cgroup has counted {plural(kills, 'out-of-memory kill')} since the "
            "job began. Ask for more host memory, or use fewer DataLoader workers."
        )
    elif kills == 0:
        advice = (
            "Its cgroup has counted no out-of-memory kill. Either native code called exit, or a "
            f"person or a program killed it: look at what rank {first.rank} printed last, and at "
            f"the scheduler's log on {first.host}."
        )
    else:
        advice = "It was killed without warning. " + _CHECK_KILL.format(host=first.host)
    return Words(f"{name_ranks(culprits, how)}{_while(found.waiters, culprits)}", advice)


def device_failed(found: findings.DeviceFailed) -> Words:
    culprits, first = found.culprits, found.ranks[0]
    summary = f"torch found an error on the GPU of {name_ranks(culprits)}"
    summary += _while(found.waiters, culprits)
    advice = (
        f"NCCL has reported no fault of the network. Look for a CUDA error on "
        f"{first.clues.get('gpu', 'the GPU')} in what rank {first.rank} printed last. "
        "CUDA_LAUNCH_BLOCKING=1 shows the line that launched the kernel."
    )
    return Words(summary, advice)


def vanished(found: findings.Vanished) -> Words:
    culprits, host = found.culprits, found.ranks[0].host
    summary = (
        f"{name_ranks(culprits)} died or went off the network{_while(found.waiters, culprits)}"
    )
    advice = f"Connections to {host} closed and it no longer answers. "
    return Words(summary, advice + _CHECK_KILL.format(host=host))


def store_host_died(found: findings.StoreHostDied) -> Words:
    host = found.ranks[0]
    summary = f"rank {host.rank} seems to have died: the store on its node is gone too"
    advice = f"Read rank {host.rank}'s log. " + _CHECK_KILL.format(host="its node")
    return Words(summary, advice)


def exited(found: findings.Exited) -> Words:
    culprits, first = found.culprits, found.ranks[0]
    if first.exit_code:
        what = f"exited with code {first.exit_code}"
        advice = f"Rank {first.rank}'s own output should say why it gave up."
    else:
        what = "finished" if first.phase == EXITED else "destroyed the process group"
        advice = advice_on(found.why.mistake) or (
            "Every rank must make the same collectives before it ends. Compare the lines above."
        )
    summary = f"{name_ranks(culprits, what)}{_while(found.waiters, culprits)}"
    return Words(summary, advice)


def terminated(found: findings.Stopped) -> Words:
    ranks, late, waits = found.ranks, found.late, found.waits
    # Once another signal has ended a rank, the launcher sends SIGTERM to the rest.
    signal = next((s.signal for s in ranks if s.signal not in ("", "SIGTERM")), ranks[0].signal)
    summary = f"{_who_was(found)} stopped from outside by {signal or 'a signal'}"
    advice = advice_on_signal(signal)
    if waits and late:
        summary += (
            f", after {name_ranks(waits)} had waited {_longest(waits)} for {name_ranks(late)}"
        )
        hung = f"If it was stopped because it hung, start at the line of rank {late[0]}."
        advice = f"{advice} {hung}" if signal == "SIGHUP" else hung
    return Words(summary, advice)


def killed(found: findings.Killed) -> Words:
    ranks, late, waits = found.ranks, found.late, found.waits
    summary = f"{_who_was(found)} killed from outside"
    advice = (
        "Look at the scheduler's log and at `dmesg`: a time limit, preemption, the out-of-memory "
        "killer or a person."
    )
    if waits:
        summary += f", after {name_ranks(waits)} had waited {_longest(waits)}"
        summary += f" for {name_ranks(late)}" if late else ""
        unseen = set(range(found.world_size)) - {snapshot.rank for snapshot in ranks}
        if late:
            start = f"the line of rank {late[0]}"
        elif unseen:
            start = f"{name_ranks(unseen)}, since the ranks that were seen only waited"
        else:
            start = "the lines above"
        advice = f"If it was killed because it hung, start at {start}. {advice}"
    return Words(summary, advice)


def stuck(found: findings.Stuck) -> Words:
    if found.cycle:
        return Words(summary_of_cycle(found.cycle), advice_on_cycle(found.cycle))
    culprits, may_be_slow = found.culprits, found.holdup is None or found.holdup.may_be_slow
    summary = f"{name_ranks(culprits, 'is', 'are')} stuck, and {_waited(found.waits, culprits)}"
    if_slow = f"If it is only slow, {_more_time(found.waits)}" if may_be_slow else ""
    return Words(summary, advice_on_stuck(found, if_slow))


def advice_on_stuck(found: findings.Stuck, if_healthy: str) -> str:
    holdup = found.holdup
    known = f"{advice_on(found.loader)} {advice_on_holdup(holdup) if holdup else ''}".strip()
    advice = known or f"Find out why rank {found.ranks[0].rank} does not get past that line."
    advice = f"{advice} {if_healthy}".rstrip()
    if lock := found.awaited_lock:
        advice += f" It holds the lock on {lock.obstacle.target}, for which rank {lock.rank} waits."
    return advice


def unrecorded_wait(found: findings.UnrecordedWait) -> Words:
    late, free, waits = found.late, found.free, found.waits
    summary = f"{_waited(waits, ())} for {name_ranks(numbers(late))}, which may be waiting in turn"
    advice = f"Rank {late[0].rank} is {late[0].activity}, and it is not known for whom. "
    if free:
        advice += (
            f"Start at the line of {name_ranks(numbers(free))}, which waits for no other rank."
        )
    else:
        advice += "Start at the process or thread that should answer it."
    return Words(summary, advice)


def still_in_earlier_call(found: findings.StillInEarlierCall) -> Words:
    ranks, call = name_ranks(found.suspects), found.behind[found.suspects[0]]
    place = f" at {name_place(call.frames[0])}" if call.frames else ""
    summary = f"{_waited(found.waits, ())} for {ranks}, still in an earlier {call.op}{place}"
    advice = (
        f"Other ranks have got through that {call.op}, so the fault may be theirs. Check that "
        "every rank sends exactly as much there as its peer expects."
    )
    return Words(summary, advice)


def stuck_gpu(found: findings.StuckGpu) -> Words:
    culprits, first = found.culprits, found.ranks[0]
    gpu = first.clues.get("gpu", "its GPU")
    summary = (
        f"the GPU of rank {first.rank} never began {found.call.op}, "
        f"and {_waited(found.waits, culprits)}"
    )
    advice = (
        f"Rank {first.rank} has issued the call, but {gpu} on {first.host} is still in earlier "
        "work: a kernel that hangs or is very slow, or a faulty GPU. Look at `nvidia-smi` and "
        "`dmesg` there. CUDA_LAUNCH_BLOCKING=1 shows the line that launched the kernel."
    )
    return Words(summary, advice)


def no_gpu_has_begun(found: findings.NoGpuHasBegun) -> Words:
    waits = found.waits
    op = next(iter(waits.values())).op
    summary = f"every member issued {op} and no GPU has begun it: {_waited(waits, ())}"
    advice = (
        "The GPUs are still in earlier work, so the network is not at fault. "
        f"CUDA_LAUNCH_BLOCKING=1 shows the line that launched it. If it is only slow, "
        f"{_more_time(waits)}"
    )
    return Words(summary, advice)


def frozen(found: findings.Frozen) -> Words:
    culprits, first = found.culprits, found.ranks[0]
    summary = (
        f"{name_ranks(culprits, 'shows', 'show')} no sign of life, "
        f"and {_waited(found.waits, culprits)}"
    )
    return Words(summary, advice_on_frozen(first))


def advice_on_frozen(rank: Snapshot) -> str:
    if rank.positions:
        return f"Rank {rank.rank}'s process exists, but it is stopped or C code holds its GIL."
    return (
        f"Rank {rank.rank} is dead, stopped, cut off, or in C code that holds the GIL. "
        f"Look at {rank.host} and its log."
    )


def constructor_failed(found: findings.ConstructorFailed) -> Words:
    summary = (
        "the models match, yet DDP's constructor could not communicate on "
        f"{name_ranks(numbers(found.ranks))}: the transport is at fault"
    )
    return Words(summary, CHECK_TRANSPORT)


def transport_stall(found: findings.TransportStall) -> Words:
    waits = found.waits
    op = next(iter(waits.values())).op
    summary = f"every member entered {op} and it does not complete: {_waited(waits, ())}"
    if not any(wait.runs_on_device and wait.has_begun is None for wait in waits.values()):
        return Words(summary, CHECK_TRANSPORT)
    advice = "Either the transport has failed, or one GPU hangs in a kernel that comes before it. "
    if any(wait.may_be_stale for wait in waits.values()):
        advice += "With TORCH_NCCL_ENABLE_TIMING=1 torch can tell, and the report names that GPU. "
    else:
        advice += "With CUDA_LAUNCH_BLOCKING=1 the report names a rank whose kernel hangs. "
    return Words(summary, f"{advice}For the transport: {CHECK_TRANSPORT}")


def _never_worked(waits: Mapping[int, Wait]) -> str:
    op = next(iter(waits.values())).op
    what = "init, where the backend connects," if op == "init" else f"{op}, the first collective,"
    return (
        f"the transport has never worked: every rank entered {what} and it has not completed in "
        f"{_longest(waits)}"
    )


def transport_never_worked(found: findings.TransportNeverWorked) -> Words:
    return Words(_never_worked(found.waits), CHECK_TRANSPORT)


def unexplained_hang(found: findings.UnexplainedHang) -> Words:
    waits, silent = found.waits, found.silent
    summary = f"{_waited(waits, ())}, and the evidence does not say which rank is at fault"
    if silent:
        advice = (
            f"{_no_answer(silent)} A silent rank need not be at fault: it cannot answer while "
            "it waits in a call that holds Python's GIL."
        )
    else:
        advice = (
            "No rank is known to be missing. If the lines above differ, the ranks took different "
            f"paths. Otherwise: {CHECK_TRANSPORT}"
        )
    return Words(summary, advice + _STORE_LOST if found.is_store_lost else advice)


def unexplained_error(found: findings.UnexplainedError) -> Words:
    victims, silent = found.victims, found.silent
    what = "was aborted" if all(s.presence == DEAD for s in victims) else "failed"
    summary = (
        f"a collective {what} on {name_ranks(numbers(victims))}, and the evidence does not say "
        "which rank is at fault"
    )
    advice = (
        _no_answer(silent)
        if silent
        else (
            f"Check that every rank passes the same sizes and dtypes. Otherwise: {CHECK_TRANSPORT}"
        )
    )
    return Words(summary, advice + _STORE_LOST if found.is_store_lost else advice)


def still_waiting(found: LongWait) -> Words:
    waits, late = found.waits, found.late
    if found.has_never_worked:
        return Words(_never_worked(waits), CHECK_TRANSPORT)
    target = f"for {name_ranks(late)}" if late else "in a call that does not complete"
    return Words(f"{name_ranks(waits, 'has', 'have')} waited {_longest(waits)} {target}", "")


def _more_time(waits: Mapping[int, Wait]) -> str:
    ops = {wait.op for wait in waits.values()}
    if ops <= {MAIN_FIRST, END_OF_MAIN_FIRST}:
        return "allow this wait longer: safedist.main_first(timeout=...)."
    if ops <= {"barrier", TIMED_BARRIER}:
        return "use safedist.barrier(timeout=...) on every rank, or raise SAFEDIST_TIMEOUT."
    return "raise the timeout: safedist.init(timeout=...) or SAFEDIST_TIMEOUT."


def _who_was(found: findings.Stopped) -> str:
    if len(found.ranks) == found.world_size:
        return "the job was"
    return name_ranks(numbers(found.ranks), "was", "were")


def _no_answer(silent: Sequence[Snapshot]) -> str:
    return f"No answer came from {name_ranks(numbers(silent))}; look at {silent[0].host} first."


def _them(culprits: Collection[object]) -> str:
    return "it" if len(culprits) == 1 else "them"


def _while(waiters: Collection[int], culprits: Collection[object]) -> str:
    return f" while {name_ranks(waiters)} waited for {_them(culprits)}" if waiters else ""


def _longest(waits: Mapping[int, Wait]) -> str:
    return format_duration(max(wait.seconds for wait in waits.values()))


def _waited(waits: Mapping[int, Wait], culprits: Collection[int]) -> str:
    timeout = max(waits.values(), key=lambda wait: wait.seconds).timeout
    text = f"{name_ranks(waits.keys() - culprits, 'has', 'have')} waited {_longest(waits)}"
    text += f" for {_them(culprits)}" if culprits else ""
    return text + (f" (timeout {format_duration(timeout)})" if timeout else "")
