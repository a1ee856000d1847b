"""The engines. Each fills the one contract in `base`."""
