"""From init's arguments to a rank that has attended the roll call."""
