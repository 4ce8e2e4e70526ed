"""The signals that end a job, and those that ask for stacks."""
