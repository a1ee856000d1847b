"""Runs an unchanged Horovod or kvstore script on hvdgluon's trainers."""
