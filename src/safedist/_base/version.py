"""The version of safedist."""

__version__ = "0.1.0"
