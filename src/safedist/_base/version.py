"""The version of safedist."""

__version__ = "0.2.0"
