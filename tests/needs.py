"""What some tests need of the machine. They skip without it, except in CI."""

import os

import pytest

from hvdgluon.launch import lab


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need_lab():
    try:
        lab.check_available()
    except ValueError as error:
        missing(str(error))
