"""Turning summed gradients into new weights, on the workers or on the servers."""
