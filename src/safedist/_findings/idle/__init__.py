"""Ranks that do no work, although no call holds them up."""
