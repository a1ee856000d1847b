"""Predicting what a cluster would do. Only `--model` makes it import MXNet."""
