"""`hvdgluon check`: is a script distributed correctly?

In each rank an `observer` reports what the script does, at one rank and at two. `runs` collects
that as `evidence`, the `judges` draw a verdict from it, and their `mends` are tried on a copy.
"""
