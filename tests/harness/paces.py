"""Jobs in made-up time, whose steps go through the real timeline at random moments."""

import itertools
import math
from random import Random

from safedist._base.frames import Frame
from safedist._core.evidence import pace
from safedist._core.evidence.pace import RankPace
from safedist._findings.pace.probe_timeline import Timeline, spans_of, spent_in
from safedist._record.waits.stack_reading import Sample

WINDOW, PERIOD = 60.0, 1 / 6
BLOCKED = Sample(pace.WAITING, is_waiting=True)


def at(phase, line, **facts):
    return Sample(phase, ("train.py", line, "main"), **facts)


class PacedJob:
    """`work(rank, step, random)` gives a list of samples and their seconds. Then all meet."""

    def __init__(self, size, work, seed=0, ranks_on_host=1, barriers=lambda step: 0):
        self.size, self.work, self.random = size, work, Random(seed)
        self.hosts = [f"node-{rank // ranks_on_host}" for rank in range(size)]
        self.now, self.step, self.groups, self.peers = 0.0, 0, {}, {}
        self.timelines = [
            Timeline(0.0, WINDOW, PERIOD, lambda: barriers(self.step)) for _ in range(size)
        ]
        self._sampled, self._due = [0.0] * size, [self._pause() for _ in range(size)]

    def run(self, seconds):
        """Yields the ranks' paces after each slice from the first whole window on."""
        count = 0
        while self.now < seconds:
            self._run_step()
            if count < (count := self.timelines[0].count) >= pace.BLOCKS:
                yield self.paces()

    def paces(self):
        return [self._pace(rank, timeline) for rank, timeline in enumerate(self.timelines)]

    def _pause(self):
        return PERIOD * (0.5 + self.random.random())

    def _run_step(self):
        self.step += 1
        parts = [self.work(rank, self.step, self.random) for rank in range(self.size)]
        end = self.now + max(sum(seconds for _, seconds in own) for own in parts) + 0.002
        for rank, own in enumerate(parts):
            own = [*own, (BLOCKED, math.inf)]
            ends = list(itertools.accumulate(seconds for _, seconds in own))
            while (due := self._due[rank]) < end:
                sample = next(s for (s, _), until in zip(own, ends) if due - self.now < until)
                self.timelines[rank].add(due, due - self._sampled[rank], sample, self.step, True)
                self._sampled[rank], self._due[rank] = due, due + self._pause()
        self.now = end

    def _pace(self, rank, timeline):
        slices = timeline.slices()
        return RankPace(
            rank,
            self.hosts[rank],
            timeline.count,
            pace.ON_HOST,
            True,
            spans_of(slices, has_gpu=False),
            *spent_in([part for part in slices if part.steps][-12:], Frame),
            groups=self.groups.get(rank, ["world"]),
            peers=self.peers.get(rank, []),
        )
