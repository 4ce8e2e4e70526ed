"""How `safedist doctor` finds a fault and a workaround, on described GPUs."""

import itertools

import pytest

from safedist._commands.doctor.isolate import Member, Outcome, isolate_fault, rounds_of_pairs
from safedist._commands.doctor.results import DoctorResult


@pytest.mark.parametrize("count", range(1, 9))
def test_rounds_hold_every_pair_once_and_nobody_twice(count):
    rounds = list(rounds_of_pairs(range(count)))
    assert sorted(map(tuple, itertools.chain(*rounds))) == list(
        itertools.combinations(range(count), 2)
    )
    assert all(len({*itertools.chain(*pairs)}) == 2 * len(pairs) for pairs in rounds)


@pytest.mark.parametrize(
    ("is_broken", "switch", "says"),
    [
        (
            lambda a, b: (a, b) == (5, 6),
            "NCCL_P2P_DISABLE",
            "on b, GPUs 1 and 2 (1 of 6 pairs fail)",
        ),
        (lambda a, b: b < 4, "NCCL_SHM_DISABLE", "on a, GPUs 0 and 1;"),
        (lambda a, b: a < 8 <= b, "NCCL_IB_DISABLE", "All of them include c"),
    ],
)
def test_faults_between_gpus_are_found_with_their_workaround(is_broken, switch, says):
    members = [Member(host, gpu, 0) for host in "abc" for gpu in range(4)]

    def outcome_of(trial):
        is_avoided = trial.variables and switch in trial.variables[0]
        is_hit = any(itertools.starmap(is_broken, itertools.combinations(trial.members, 2)))
        return Outcome("hangs" if is_hit and not is_avoided else "")

    def run(what, trials):
        busy = [member for trial in trials for member in trial.members]
        assert len(busy) == len(set(busy))
        return list(map(outcome_of, trials))

    fault = isolate_fault(members, "nccl", run)
    assert (fault.cure, fault.cures_all) == (f"{switch}=1", True)
    text = DoctorResult("nccl", members, [], Outcome("hangs", "all_reduce"), fault).render(True)
    assert says in " ".join(text.split())
