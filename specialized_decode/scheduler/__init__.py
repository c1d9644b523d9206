"""The one decode loop: requests share its steps, whichever entry point they come from."""
