"""What can be wrong with a job: one folder for each topic, with its probe, rules and words."""
