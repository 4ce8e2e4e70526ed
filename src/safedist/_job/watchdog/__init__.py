"""Rounds over the store, the deadlines, and the end of a failed job."""
