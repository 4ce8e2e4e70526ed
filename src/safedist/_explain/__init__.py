"""From the logs of a plain torch job to its cause. Imports no torch."""
