"""`--trace`: the spans of all processes in one file of Chrome's JSON format.

A process appends its spans (`kvstore/trace.py`) to a `spool` on its host. They reach the launcher
as its output does, and `timeline` lays them out and writes them to the `file`.
"""
