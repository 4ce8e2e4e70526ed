"""Working out what this rank waits for, from the record, the backend and the stacks."""
