"""The families we know: a map from the host's modules to one structure, and the one layer loop over it."""
