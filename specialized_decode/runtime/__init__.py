"""What runs: routing, graphs, the state of sequences, and the steps over it."""
