"""The parts of differential.py: plans, their scripts, running one, and comparing two runs."""
