"""The metadata is in pyproject.toml. After installing, run `hvdgluon setup` to build Horovod."""

from setuptools import setup

setup()
