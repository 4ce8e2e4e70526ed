"""Runs a test's `script` function as a real job of several processes, and judges it."""
