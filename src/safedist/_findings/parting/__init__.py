"""Ranks that took different paths: where they parted, and which mistake that shows."""
