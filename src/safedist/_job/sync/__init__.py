"""barrier, main_first and on_any_rank."""
