"""The command line: one file or folder for each subcommand."""
