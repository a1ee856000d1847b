"""Sampling, loading, metrics and the named data sets."""
