"""Weights and gradients in a plain Redis, with no modules."""
