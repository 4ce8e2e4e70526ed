"""Whether a failure is the fault of the code or of a machine, and the health of a host."""
