"""All that safedist knows of Linux, CPython, the launchers and torch."""
