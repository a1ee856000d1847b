"""Runs an unchanged script: one for a single process, for Horovod or for the kvstore."""
