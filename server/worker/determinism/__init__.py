"""Makes clocks and randomness read the same when a step runs again."""
