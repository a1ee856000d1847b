"""Slurm's way to write many hosts, such as `gpu[01-04,07],login`."""

import itertools
import math
import re

MOST_HOSTS = 4096

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[\]]*\])")


def expand_list(text: str) -> list[str]:
    """The hosts of a comma list. Raises `ValueError` with the cause."""
    hosts: list[str] = []
    for item in _COMMA_OUTSIDE_BRACKETS.split(text):
        hosts += expand(item.strip())
        _check_count(len(hosts))
    return hosts


def expand(pattern: str) -> list[str]:
    """Every combination of the numbers in its brackets. Raises `ValueError` with the cause."""
    parts = _BRACKETS.split(pattern)
    choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
    _check_count(math.prod(map(len, choices)))
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _numbers(ranges: str) -> list[str]:
    """The first number's width is kept, as in 08-11."""
    numbers: list[str] = []
    for item in ranges.split(","):
        found = _RANGE.fullmatch(item.strip())
        if found is None or (first := int(found[1])) > (last := int(found[2] or found[1])):
            raise ValueError(f"[{ranges[:40]}] is not a rising range, such as [01-04] or [1,3,5-8]")
        _check_count(len(numbers) + last - first + 1)
        numbers += [f"{number:0{len(found[1])}}" for number in range(first, last + 1)]
    return numbers


def _check_count(count: int) -> None:
    if count > MOST_HOSTS:
        raise ValueError(f"that is more than {MOST_HOSTS:,} hosts")
