"""The common optimizers as one compiled pass over a flat buffer."""
