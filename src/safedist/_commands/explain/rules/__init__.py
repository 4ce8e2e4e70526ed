"""The messages that `safedist explain` knows, in one file for each source.

`../rule.py` says what a rule can do. Of the rules that share an anchor, the first that
matches counts. Each rule has a log in tests/logs.
"""

from . import gloo, launchers, machine, nccl, python, pytorch

RULES = (*python.RULES, *pytorch.RULES, *nccl.RULES, *gloo.RULES, *machine.RULES, *launchers.RULES)
