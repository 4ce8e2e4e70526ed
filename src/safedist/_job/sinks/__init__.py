"""Where a report or a notice goes: the console, files, hooks and the webhook."""
