"""One round over the store: every rank posts an outline of its state, and one judges.

Only if the outlines lead to a report are the few ranks that it shows asked for the rest.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

from ..._base.codec import decode, to_json
from ..._base.store import MOST_POLLS, StoreClient
from ..._base.timing import ANSWER_PATIENCE, EVENT_PERIOD
from ..._core.proof import Claim
from ..._core.snapshot import Presence, Snapshot, Wait
from ..._findings.judge import Verdict, judge

#: How long the judge waits for a rank that missed the last round too.
_PATIENCE_AGAIN = EVENT_PERIOD + 0.1
#: The values of a round's stage counter.
DETAILS_WANTED, DECIDED = 1, 1 << 8
#: The keys that each round makes, and for how many rounds they are kept.
_KEYS_OF_ROUND = ("judge", "started", "answers", "stage", "verdict")
_ROUNDS_KEPT = 16
#: The fields of a snapshot that differ between ranks in the same situation.
_TIMES = ("idle", "quiet", "usual_step", "seconds_at_rest", "sleep_left")
#: Up to this many ranks, the judge reads their states without first waiting for their count.
_FEW_RANKS = 64


def post_state(
    client: StoreClient, number: int, own: Snapshot, unresponsive: Sequence[Snapshot] = ()
) -> None:
    """Post this rank's outline, and the states of its `unresponsive` neighbours.

    A rank that has gone posts its whole state, since it cannot be asked for more later.
    """
    client.set(
        f"state/{own.rank}", encode_state(number, own if own.gone else own.outline(), unresponsive)
    )


def encode_state(number: int, own: Snapshot, unresponsive: Sequence[Snapshot]) -> dict[str, Any]:
    """The entry that a rank posts.

    Most ranks are in the same situation. That is kept apart from who they are, so that the judge
    parses it once.
    """
    waits = [replace(wait, seconds=0.0) for wait in own.waits]
    times = {name: getattr(own, name) for name in _TIMES}
    shared = Snapshot(**{**vars(own), **dict.fromkeys(_TIMES, 0)})
    shared.rank, shared.host, shared.pid, shared.waits = 0, "", 0, waits
    return {
        "round": number,
        "who": [own.host, own.pid, [wait.seconds for wait in own.waits]],
        "times": times,
        "situation": to_json(shared),
        "unresponsive": unresponsive,
    }


def final_states(client: StoreClient, ranks: list[int]) -> list[Snapshot]:
    """What is known of ranks that do not answer now."""
    return [_gone_or_silent(earlier) for earlier, _ in _read_states(client, ranks, {})]


class Round:
    """The judge's side of one round. Owns the answers so far, and may hang in the store."""

    def __init__(
        self, client: StoreClient, number: int, world_size: int, earlier: Claim = frozenset()
    ) -> None:
        """`earlier` is the claim of a round that had ended before this one began."""
        self._client, self._number, self._world_size = client, number, world_size
        self._earlier = earlier
        self._answers: dict[int, Snapshot] = {}
        self._from_neighbours: dict[int, Snapshot] = {}
        #: The latest state of each rank that has not answered, and the round that it was for.
        self._silent: dict[int, tuple[int, Snapshot]] = {}
        self._situations: dict[str, Snapshot] = {}
        self._ranks: list[Snapshot] = []

    def gather(self, expected: int, unresponsive: Callable[[], list[Snapshot]]) -> None:
        """Wait for the `expected` answers. `unresponsive` gives the judge's own neighbours."""
        clock = self._client.clock
        began, allowance = clock.now(), self._world_size / MOST_POLLS
        if self._world_size > _FEW_RANKS:
            key = f"answers/{self._number}"
            self._client.wait_for_count(key, expected, _PATIENCE_AGAIN + allowance, pollers=1)

        def is_complete() -> bool:
            self._read([rank for rank in range(self._world_size) if rank not in self._answers])
            self._from_neighbours.update((snapshot.rank, snapshot) for snapshot in unresponsive())
            waited = clock.now() - began - allowance
            # After a backend's error, a rank that seems frozen may be in the middle of dying.
            may_hurry = not any(snapshot.error for snapshot in self._answers.values())
            return all(
                (rank in self._from_neighbours and (may_hurry or self._from_neighbours[rank].gone))
                or (may_hurry and said_in < self._number - 1 and waited > _PATIENCE_AGAIN)
                for rank, (said_in, _) in self._silent.items()
            )

        clock.wait_until(is_complete, began + ANSWER_PATIENCE + allowance - clock.now(), 0.03)

    def judge(self, own: Snapshot) -> Verdict:
        """Judge the answers. `own` is the judge's state now: its wait may have ended meanwhile."""
        self._answers[own.rank] = own
        self._ranks = [self._best(rank) for rank in range(self._world_size)]
        return judge(self._ranks, earlier=self._earlier)

    def complete(
        self, verdict: Verdict, with_stacks: bool, supply: Callable[[Any], None]
    ) -> Verdict:
        """Judge again, with all that is known of the ranks that the report shows."""
        client, number = self._client, self._number
        shown = (
            (self._ranks[state["rank"]] for state in verdict.report.ranks) if verdict.report else ()
        )
        wanted = {
            s.rank for s in shown if not s.gone and (s.presence == Presence.LIVE or s.positions)
        }
        request = {"ranks": sorted(wanted), "stacks": with_stacks}
        client.set(f"wanted/{number}", request)
        client.add(f"stage/{number}", DETAILS_WANTED)
        supply(request)

        def has_all() -> bool:
            for rank in sorted(wanted):
                if posted := client.get_if_published(f"details/{number}/{rank}"):
                    wanted.remove(rank)
                    details = decode(Snapshot, posted)
                    if details.presence == self._ranks[rank].presence:
                        self._ranks[rank] = details
            return not wanted

        client.clock.wait_until(has_all, 1.5, interval=0.006)
        fuller = judge(self._ranks, earlier=self._earlier)
        return fuller if fuller.report else verdict

    def announce(self, verdict: Verdict) -> None:
        self._client.set(f"verdict/{self._number}", verdict)
        self._client.add(f"stage/{self._number}", DECIDED)
        # Delete an old round's keys: a healthy job with slow steps may hold rounds for months.
        for key in _KEYS_OF_ROUND if self._number > _ROUNDS_KEPT else ():
            self._client.discard(f"{key}/{self._number - _ROUNDS_KEPT}")

    def _read(self, ranks: list[int]) -> None:
        for snapshot, posted in _read_states(self._client, ranks, self._situations):
            rank, is_fresh = snapshot.rank, posted["round"] >= self._number
            if is_fresh or not snapshot.can_wait:
                self._answers[rank] = snapshot
                self._silent.pop(rank, None)
            else:
                self._silent[rank] = posted["round"], snapshot
            if is_fresh:
                self._from_neighbours.update(
                    (s["rank"], decode(Snapshot, s)) for s in posted["unresponsive"]
                )

    def _best(self, rank: int) -> Snapshot:
        """The state to judge a rank by: its own answer, unless it has died since."""
        own, from_neighbour = self._answers.get(rank), self._from_neighbours.get(rank)
        if from_neighbour is not None and (
            own is None
            or from_neighbour.died_after_leaving
            or (from_neighbour.presence == Presence.DEAD and not own.gone)
        ):
            return from_neighbour
        return _gone_or_silent(self._silent[rank][1]) if own is None else own


def _read_states(
    client: StoreClient, ranks: list[int], situations: dict[str, Snapshot]
) -> Iterator[tuple[Snapshot, dict[str, Any]]]:
    """Each rank's latest state, with its entry. `situations` keeps those parsed so far, by text."""
    for rank, posted in zip(ranks, client.get_many([f"state/{rank}" for rank in ranks])):
        text, (host, pid, ages) = posted["situation"], posted["who"]
        if text not in situations:
            situations[text] = decode(Snapshot, json.loads(text))
        shared = situations[text]
        waits = [Wait(**{**vars(w), "seconds": age}) for w, age in zip(shared.waits, ages)]
        own = {"rank": rank, "host": host, "pid": pid, "waits": waits, **posted["times"]}
        yield Snapshot(**{**vars(shared), **own}), posted


def _gone_or_silent(earlier: Snapshot) -> Snapshot:
    """A state from an earlier round tells nothing of where a rank is now, unless it has gone."""
    if earlier.gone:
        return earlier
    return Snapshot(earlier.rank, earlier.host, earlier.pid, Presence.SILENT)
