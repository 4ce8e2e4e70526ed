"""wrap_ddp and check_in_sync."""
