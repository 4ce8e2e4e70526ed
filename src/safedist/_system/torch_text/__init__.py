"""What torch's file names, messages, variables and dumps mean. Nothing here imports torch."""
