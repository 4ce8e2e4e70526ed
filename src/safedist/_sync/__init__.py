"""Keeping ranks in step: barriers, main_first, on_any_rank and check_in_sync."""
