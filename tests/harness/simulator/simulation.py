"""The ranks of one simulated job, which move in any order."""

from functools import partial

from .backend import Backend
from .rank import Rank


class Simulation:
    """Use it inside `stand_ins.standing_in`."""

    def __init__(self, release, groups, programs):
        self.backend = backend = Backend(release, groups)
        self.ranks = [
            Rank(number, len(programs), release, groups, backend, program)
            for number, program in enumerate(programs)
        ]
        #: The programs' name for each of the recorder's groups.
        self.names = {g.name: name for rank in self.ranks for name, g in rank.groups.items()}

    def run(self, random):
        """Yields after each move of a host or a device, until none can move."""
        # A slow rank or device lets the others get far ahead.
        speeds = [random.choice([1, 1, 5]) for _ in self.ranks]
        device_speed = random.choice([0.05, 1])
        while True:
            moves = {rank.move: speeds[rank.number] for rank in self.ranks if rank.can_move}
            for work in self.backend.ready_on_devices():
                moves[partial(self.backend.begin, work)] = device_speed
            if not moves:
                return
            random.choices(list(moves), list(moves.values()))[0]()
            yield

    def run_to_standstill(self, random):
        for _ in self.run(random):
            pass
        return self

    def look(self, after):
        """Every rank's snapshot, once they have all stood still for so many seconds more."""
        for rank in self.ranks:
            rank.stand_still(after)
        return [rank.snapshot() for rank in self.ranks]
