"""A parameter-server runtime on the ps-lite inside MXNet."""
