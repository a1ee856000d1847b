"""`hvdgluon check`: is a script distributed correctly?

`runs` watches it at one rank and at two. In each rank an `observer` reports what it sees, and
`step_size` and `findings` judge those reports.
"""
