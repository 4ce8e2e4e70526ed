"""Writing down each call, on the thread that makes it."""
