"""The families that we do not know: their own step on a static cache, routed and captured."""
