"""The state of a rank, who waits for whom, and the proof that a wait cannot end. Pure."""
