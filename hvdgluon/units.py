"""Quantities as people type them."""

import math
import re

from hvdgluon.errors import UsageError

_BANDWIDTH = re.compile(
    r"(?P<number>(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)\s*(?P<prefix>([kmgt]i?)?)"
    r"(?P<unit>bits?|bytes?|b|)(?P<per_second>ps|/s|/sec|)",
    re.IGNORECASE | re.ASCII,
)
_PREFIXES = ("", "k", "M", "G", "T")
_EXAMPLES = "such as 100Mbit, 10 Gbps or 1.25GB/s"


def parse_bandwidth(text: str) -> float:
    """Bits a second. Raises `UsageError` for text that could mean either bits or bytes."""
    match = _BANDWIDTH.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None:
        raise UsageError(f"{text!r} is not a bandwidth. Give a number and a unit, {_EXAMPLES}.")
    number, prefix = float(match["number"]), match["prefix"]
    power = "_kmgt".index(prefix[:1].lower() or "_")
    amount = number * (1024 if prefix.lower().endswith("i") else 1000) ** power
    if not 0 < 8 * amount < math.inf:
        raise UsageError(f"A bandwidth must be finite and above zero, {_EXAMPLES}, not {text!r}.")
    bits = _bits_in_unit(prefix, match["unit"], match["per_second"])
    if bits is None:
        prefix = _PREFIXES[power] + prefix[1:].lower() if prefix else _likely_prefix(number)
        stem = match["number"] + prefix
        raise UsageError(
            f"The bandwidth {text!r} is ambiguous. Write {stem}bit for bits a second, "
            f"or {stem}B/s for bytes, which is 8 times as much."
        )
    return amount * bits


def format_bandwidth(bits_per_second: float) -> str:
    """Such as `100Mbit`, to six digits. `parse_bandwidth` reads it back."""
    rounded = float(f"{bits_per_second:g}")  # first, or 999,999,999 would be 1000Mbit
    power = sum(rounded >= 1000**step for step in range(1, len(_PREFIXES)))
    return f"{rounded / 1000**power:g}{_PREFIXES[power]}bit"


def _bits_in_unit(prefix: str, unit: str, per_second: str) -> int | None:
    if len(unit) > 1:
        return 1 if unit.lower().startswith("bit") else 8
    # The case of a lone "b" counts only where it looks chosen: people write "10GB Ethernet".
    if unit == "b" and (per_second == "ps" or prefix[:1].isupper()):
        return 1
    if unit == "B" and per_second not in ("", "PS"):
        return 8
    return None


def _likely_prefix(number: float) -> str:
    return "G" if number < 100 else "M" if number < 1e6 else ""
