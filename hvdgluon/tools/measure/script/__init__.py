"""Watching a user's script, some updates at a time.

`job` launches it under `__main__`, whose `watcher` carries out the orders of `protocol`.
"""
