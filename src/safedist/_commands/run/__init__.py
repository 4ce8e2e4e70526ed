"""`safedist run`: torchrun, with protection for the script and a supervisor for the job."""
