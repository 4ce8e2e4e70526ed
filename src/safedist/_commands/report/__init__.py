"""`safedist report`: the report of a job that has ended."""
