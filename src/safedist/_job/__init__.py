"""One rank's part in a job, from init to its exit, and the functions that a script calls."""
