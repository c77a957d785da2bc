"""One clause as a small dense problem, and the ways to bound that."""
