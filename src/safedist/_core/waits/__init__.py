"""From the snapshots to the graph of waits, which feeds the proof and decides blame."""
