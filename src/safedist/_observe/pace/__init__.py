"""Sampling where this rank's time goes."""
