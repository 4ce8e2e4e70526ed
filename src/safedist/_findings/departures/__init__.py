"""Ranks that have gone: crashed, died, left, or been stopped from outside."""
