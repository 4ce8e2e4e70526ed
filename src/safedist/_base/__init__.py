"""What every other package uses: the log, settings, time, threads, text and the store."""
