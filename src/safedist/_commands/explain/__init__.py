"""`safedist explain`: the cause of a failure, from the logs of any job."""
