"""Waits that ended at the timeout or in an error of the backend, and those that are long."""
