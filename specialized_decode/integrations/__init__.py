"""Each host's side of the package."""
