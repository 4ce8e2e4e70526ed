"""From the script's calls to this rank's snapshot."""
