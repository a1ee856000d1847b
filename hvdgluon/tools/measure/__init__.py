"""The one harness under `compare`, `bench`, `check` and the benchmarks.

`contenders` lists the settings and makes a job of each. Inside a job, `trainers` builds the
contender's trainer, `loop` or a user's `script` takes the steps, and `laps` records their times.
"""
