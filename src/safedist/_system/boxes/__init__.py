"""The file in which a rank's last calls and state outlive it, and its readers."""
