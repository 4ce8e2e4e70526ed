"""The messages that `safedist explain` knows, in one file for each source.

`../rule.py` says what a rule can do. Of the rules that share an anchor, the first that
matches counts. Each rule has a log in tests/logs.
"""

from . import frameworks, gloo, machine, nccl, python, pytorch, schedulers, torchrun

_SOURCES = (python, pytorch, nccl, gloo, machine, torchrun, frameworks, schedulers)
RULES = tuple(rule for source in _SOURCES for rule in source.RULES)
