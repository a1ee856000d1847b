"""Matching two lists of parameters, such as a net's and a file's."""

from collections.abc import Sequence


def match_by_name(wanted: Sequence[str], offered: Sequence[str]) -> list[int]:
    """For each wanted name, its partner's position among as many offered ones.

    Gluon numbers layers as it creates them, so a process that has built one net more has other
    names. Unless all names agree, the position decides.
    """
    positions = {name: position for position, name in enumerate(offered)}
    if len(positions) == len(offered) and positions.keys() == set(wanted):
        return [positions[name] for name in wanted]
    return list(range(len(offered)))


def shapes_fit(one: Sequence[int] | None, other: Sequence[int] | None) -> bool:
    """A deferred shape has zeros where it is not known yet."""
    if one is None or other is None:
        return True
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(a == b or min(a, b) <= 0 for a, b in pairs)
