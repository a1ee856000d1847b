"""Sparse gradients and weights: only the rows that a step touches travel."""
