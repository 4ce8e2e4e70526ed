"""The data that the probes of the topics put into a snapshot."""
