"""Batch norm over the global batch: `convert.py` puts the operator of `operator.py` into a net."""
