"""Checks of a host and of a job's settings, shared by init and doctor. Imports no torch."""
