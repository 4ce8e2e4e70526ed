"""`safedist doctor`: check the hosts, and try real collectives on them."""
