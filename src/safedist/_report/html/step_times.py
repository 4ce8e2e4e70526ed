"""One bar for each rank: its average step, by phase."""

from __future__ import annotations

from ..._durations import format_duration
from ..._state import pace
from ..._state.pace import StepTime
from ..step_table import share
from ..wording_pace import PHASE_NAMES, short_time
from .markup import Content, tag
from .model import PageModel

#: "waiting" is the class of a rank's role.
_CLASSES = {phase: "blocked" if phase == pace.WAITING else phase for phase in pace.PHASES}


def draw_step_times(model: PageModel) -> Content:
    states = sorted(model.states.items())
    timed = {rank: s.step_time for rank, s in states if s.step_time and s.step_time.seconds > 0}
    if not timed:
        return None
    longest = max(timing.seconds for timing in timed.values())
    phases = [p for p in pace.PHASES if any(share(timing, p) > 0 for timing in timed.values())]
    rows = []
    for rank, timing in timed.items():
        idle = model.states[rank].idle
        cells = [
            short_time(timing.seconds),
            f"then idle for {format_duration(idle)}" if idle else "",
        ]
        bar = tag("div", [_part(timing, phase, longest) for phase in phases])
        rows.append(tag("tr", tag("th", f"rank {rank}"), [tag("td", c) for c in (*cells, bar)]))
    is_training = any(timing.is_training for timing in timed.values())
    what = "The average step" if is_training else "The average time from one call to the next"
    return (
        tag("p.legend", [tag("span", tag(f"i.{_CLASSES[p]}"), PHASE_NAMES[p]) for p in phases]),
        tag("div.scroll", tag("table.steps", rows)),
        tag("p.note", f"{what} before the failure, from samples of each rank's stack."),
    )


def _part(timing: StepTime, phase: str, longest: float) -> Content:
    seconds = timing.split.get(phase, 0.0)
    title = f"{PHASE_NAMES[phase]}: {short_time(seconds)}, {share(timing, phase):.0%}"
    width = f"width: {seconds / longest:.2%}"
    return tag(f"span.{_CLASSES[phase]}", title=title, style=width) if seconds > 0 else None
