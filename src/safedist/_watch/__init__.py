"""Recording what a rank does, comparing notes with the others, and ending a failed job."""
