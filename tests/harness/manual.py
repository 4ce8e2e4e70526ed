"""The code that the manual shows."""

import re
from pathlib import Path

_PRODUCTION = Path(__file__).parents[2] / "docs/guides/production.md"
#: What the recipes take for granted.
SETTING = """\
import os, signal, torch, safedist
from harness import cues
job = safedist.init(timeout=600)
model = safedist.wrap_ddp(torch.nn.Linear(2, 1).to(job.device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""


def recipe(heading):
    """The first block of code under that heading of the guide to production."""
    section = _PRODUCTION.read_text("utf-8").partition(f"\n## {heading}\n")[2]
    return re.search(r"^```\w+\n(.*?)^```$", section, re.MULTILINE | re.DOTALL).group(1)
