"""Options that take several values, with commas between."""

import re

from hvdgluon.errors import UsageError


def split_names(option: str, text: str | None) -> list[str]:
    """The distinct items of a comma list, in order. An absent option has none."""
    if text is None:
        return []
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise UsageError(f"{option} has an empty item in {text!r}. Put one comma between items.")
    return list(dict.fromkeys(names))


def parse_counts(option: str, text: str) -> list[int]:
    if not re.fullmatch(r" *[1-9][0-9]{0,8}( *, *[1-9][0-9]{0,8})* *", text):
        raise UsageError(f"{option} takes whole numbers from 1, with commas between, not {text!r}.")
    return [int(word) for word in text.split(",")]
