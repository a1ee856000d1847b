"""Timing trainers and engines against each other.

Each contender is a `live_job` whose ranks (`worker`) wait for orders. `turns` alternates the jobs,
`memory` watches one alone, and `training` and `sweep` turn the timings into documents.
"""
