"""`safedist run`: torchrun, with protection for the script and a supervisor for the job."""

ABOUT = "torchrun, with its flags: protect a script without editing it, and survive a lost node"
