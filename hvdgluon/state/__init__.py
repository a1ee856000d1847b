"""Weights and optimizer state: copying them between ranks and to files."""
