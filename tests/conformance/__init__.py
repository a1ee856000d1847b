"""Training loops that run unchanged as the reference and on every engine and path."""
