"""Watching a user's script for some updates, and then ending it.

`job` launches the script under `__main__`, whose `watcher` reports as `protocol` says.
"""
