"""`safedist report`: what a dead job has left behind. Imports no torch."""
