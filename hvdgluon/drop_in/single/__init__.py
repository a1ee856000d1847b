"""A script for one process, on all ranks: each runs all of it, and only net calls are split.

`start` prepares a rank before the script runs, and `session` hooks MXNet. `calls` splits a call by
the `plan` that a `trial` has found, `gradients` averages after backward, and `loading` shares the
batches. They all talk through `exchange`.
"""
