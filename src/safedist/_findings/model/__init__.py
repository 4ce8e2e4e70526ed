"""Models that differ between ranks, in their structure or in their weights."""
