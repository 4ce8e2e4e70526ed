"""Jobs that are slower than they could be: stragglers and slowdowns."""
