"""Runs an unchanged Horovod or kvstore script on hvdgluon's trainers.

This is the only code that replaces anything of MXNet's or Horovod's in a training run.
"""
