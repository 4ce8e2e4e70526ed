"""From the ranks' snapshots to a verdict. Pure functions: no torch, no I/O, no clock."""
