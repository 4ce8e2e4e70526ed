"""Which context the notice `foreign-gpu` names."""

from safedist._base.frames import Frame
from safedist._findings.training import foreign_gpu
from safedist._findings.training.facts import Context, Facts, Run


def run_with(second_rank, step):
    """Rank 2 has loaded onto GPU 1, and a copy from there has opened GPU 0 too."""
    loaded = Context("1", "GPU 1", False, Frame("train.py", 7, "main"))
    everywhere = [Context("0", "GPU 0", False), loaded, Context("2", "GPU 2", True)]
    own = Facts(0, step, contexts=[Context("0", "GPU 0", True)])
    return Run([own, second_rank, Facts(2, step, contexts=everywhere)], is_over=False)


def test_the_gpu_that_a_tensor_was_loaded_onto_goes_first():
    owner = Facts(1, 9, contexts=[Context("1", "GPU 1", True)])
    wrong = foreign_gpu.find(run_with(owner, 9))
    assert "rank 2 holds a context on GPU 1" in wrong.summary and "map_location" in wrong.advice


def test_a_rank_that_has_not_told_of_its_gpu_is_awaited_for_a_while():
    assert foreign_gpu.find(run_with(Facts(1), 9)) is None
    assert "on GPU 0" in foreign_gpu.find(run_with(Facts(1), 1000)).summary
