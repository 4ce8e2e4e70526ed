"""`safedist status`: where every rank of a running job is."""
