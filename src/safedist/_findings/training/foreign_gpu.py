"""`foreign-gpu`: a rank holds a context, and so memory, on the GPU of another."""

from __future__ import annotations

from ..._base.ranks import name_ranks
from .facts import Run, Wrong, lines_at

#: The steps for which a rank is awaited that has not told which GPU is its own. It may have none.
_PATIENCE = 512


def find(run: Run) -> Wrong | None:
    is_early = not run.is_over and max(facts.step for facts in run.ranks) < _PATIENCE
    if is_early and not all(facts.contexts for facts in run.ranks):
        return None
    held = [(facts.rank, context) for facts in run.ranks for context in facts.contexts]
    owners = {context.key: (rank, context) for rank, context in held if context.holds_model}
    foreign = [(rank, c) for rank, c in held if not c.holds_model and c.key in owners]
    if not foreign:
        return None
    # A copy between two GPUs may open contexts on others too, so a load goes first.
    first, context = min(foreign, key=lambda pair: not pair[1].loaded_at)
    owner, own = owners[context.key]
    ranks = [rank for rank, other in foreign if other.key == context.key]
    summary = (
        f"{name_ranks(ranks, 'holds', 'hold')} a context on {own.name} too, which takes memory "
        f"from rank {owner}, seen in step {run.ranks[first].step}"
    )
    if context.loaded_at:
        advice = 'Pass map_location="cpu" to torch.load: a tensor goes back to the GPU it was on.'
    else:
        advice = (
            "What has opened it is not known. Call torch.cuda.set_device(local_rank) before "
            'anything else uses CUDA, and look for a fixed device such as "cuda:0". A new thread '
            "begins on GPU 0, so one that saves or loads in the background may do this too. If the "
            "memory does not matter, set SAFEDIST_QUIET=foreign-gpu."
        )
    return Wrong(summary, lines_at("A tensor was loaded onto it here:", context.loaded_at), advice)
