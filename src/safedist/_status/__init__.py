"""`safedist status`: a look at a running job. Imports no torch."""
