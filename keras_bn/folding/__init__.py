"""Move each BN along the graph until layers absorb it."""
