"""Generated programs, run on a model of torch that knows the truth, and seen by the real sources.

programs.py   what each rank does
backend.py    the truth: which calls were issued when, and which have completed
stand_ins.py  what takes the place of torch, the clock and /proc
rank.py       one rank's script, which drives the recorder and the observer
simulation.py the ranks together

tests/unit/test_bounds.py checks every source's bounds against this model of gloo and NCCL.
"""
