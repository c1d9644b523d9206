"""Between a request's text and the scheduler's tokens."""
