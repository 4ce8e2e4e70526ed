"""A model of gloo and NCCL that knows the truth. Of safedist it uses only the channels' names."""

import itertools
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from safedist._core import channels

from .programs import Step


@dataclass(eq=False)
class Work:
    """One call of one rank, which the backend has taken."""

    rank: int
    step: Step
    #: Its place among its group's collectives, or among the transfers of its direction and peer.
    place: int
    #: What a device must complete before it can begin this one.
    behind: list = field(default_factory=list)
    has_begun: bool = False
    completed_at: int = 0
    #: The other end, by its place in the group, once a recv has been answered.
    source: int = -1

    def _source_rank(self):
        return self.source


class Backend:
    """Time is the number of events so far. A call completes as early as it can."""

    def __init__(self, release, groups):
        self._is_on_device, self._groups = release.is_on_device, groups
        self._clock = itertools.count(1)
        #: By rank and group.
        self.collectives = defaultdict(list)
        #: By rank, group and channel: the calls that the script has begun, and when each was taken.
        self.begun, self._taken_at = Counter(), defaultdict(list)
        self.unfinished = []
        #: Sends and receives that have begun, and have no answer yet.
        self._unpaired = []

    def now(self):
        return next(self._clock)

    def taken(self, rank, group, channel, by=float("inf")):
        return bisect_right(self._taken_at[rank, group, channel], by)

    def channels_of(self, rank, group):
        return {channel for who, name, channel in self.begun if (who, name) == (rank, group)}

    def announce(self, rank, group, *names):
        """The script has entered a call, which the backend has yet to take."""
        self.begun.update((rank, group, name) for name in names)

    def count(self, rank, group, *names):
        for name in names:
            self._taken_at[rank, group, name].append(next(self._clock))

    def channels_for(self, step):
        if not step.is_transfer:
            return [channels.COLLECTIVES]
        tags = () if step.other is None else (None, 0 if self._is_on_device else step.tag)
        return [channels.of_transfers(step.op, step.other, tag) for tag in tags]

    def take(self, rank, step, awaited):
        """`awaited` are the calls behind which the script has ordered all that it does next."""
        names = self.channels_for(step)
        self.count(rank, step.group, *names)
        work = Work(rank, step, self.taken(rank, step.group, names[0]) if names else 0)
        if not step.is_transfer:
            self.collectives[rank, step.group].append(work)
        if self._is_on_device:
            in_line = [other for other in self.unfinished if _share_a_stream(other, work)]
            work.behind = [other for other in (*awaited, *in_line) if not other.completed_at]
        self.unfinished.append(work)
        if not self._is_on_device:
            self.begin(work)
        return work

    def ready_on_devices(self):
        waiting = (work for work in self.unfinished if not work.has_begun)
        return [work for work in waiting if all(other.completed_at for other in work.behind)]

    def begin(self, work):
        work.has_begun = True
        if work.step.is_transfer:
            self._pair(work)
        else:
            for other in [w for w in self.unfinished if w.has_begun and not w.step.is_transfer]:
                if all(self._has_begun(member, other) for member in self._needed_by(other)):
                    self._complete(other)

    def _complete(self, work):
        if not work.completed_at:
            work.completed_at = next(self._clock)
            self.unfinished.remove(work)

    def _pair(self, work):
        if self._is_on_device and work.step.op == "send":
            self._complete(work)  # a small one goes into a buffer
        for other in self._unpaired:
            send, recv = (work, other) if work.step.op == "send" else (other, work)
            if self._answers(send, recv):
                self._unpaired.remove(other)
                recv.source = self._groups[recv.step.group].index(send.rank)
                if recv.step.other is None:
                    names = self.channels_for(Step("recv", other=send.rank, tag=recv.step.tag))
                    self.announce(recv.rank, recv.step.group, *names)
                    self.count(recv.rank, recv.step.group, *names)
                self._complete(send)
                self._complete(recv)
                return
        self._unpaired.append(work)

    def _answers(self, send, recv):
        sent, wanted = send.step, recv.step
        if (sent.op, wanted.op, sent.group) != ("send", "recv", wanted.group):
            return False
        is_same_tag = self._is_on_device or sent.tag == wanted.tag
        return is_same_tag and sent.other == recv.rank and wanted.other in (None, send.rank)

    def _needed_by(self, work):
        members, root = self._groups[work.step.group], work.step.other
        if work.step.op != "broadcast":
            return members
        if self._is_on_device:
            return [root]
        # It flows down a tree, so a rank needs only its ancestors and its children.
        order = members[members.index(root) :] + members[: members.index(root)]
        senders = {}
        for place in range(1, len(order)):
            # In each round, all that have the data pass it on, so their number doubles.
            senders[order[place]] = order[place - 2 ** int(math.log2(place))]
        line = [work.rank]
        while line[-1] != root:
            line.append(senders[line[-1]])
        return [*line, *(member for member, sender in senders.items() if sender == work.rank)]

    def _has_begun(self, member, work):
        theirs = self.collectives[member, work.step.group][work.place - 1 : work.place]
        return any(w.has_begun and _signature(w.step) == _signature(work.step) for w in theirs)


def _signature(step):
    return step.op, step.size, step.other


def _share_a_stream(one, other):
    def stream(work):
        step = work.step
        return work.rank, step.group, (step.op, step.other) if step.is_transfer else None

    return stream(one) == stream(other)
