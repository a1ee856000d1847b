"""Transport: each engine fills the one contract in `base`."""
