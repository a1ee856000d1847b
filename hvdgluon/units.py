"""Quantities as people type them."""

import math
import re
from decimal import Decimal

from hvdgluon.errors import UsageError

# A comma must stand before three digits: "1,5" may mean 1.5.
_DIGITS = r"([1-9]\d{0,2}([,_]\d{3})+|\d+|(?=\.\d))(\.\d*)?"
_PER_SECOND = r" ?(/ ?|per )(second|sec|s)"
_BANDWIDTH = re.compile(
    rf"(?P<number>{_DIGITS}(e[-+]?\d+)?)\s*(?P<prefix>kilo|mega|giga|tera|[kmgt]i?|)"
    rf"(?P<unit>bits?|bytes?|(?<=g)be|b|)(?P<per_second>ps|{_PER_SECOND}|)",
    re.IGNORECASE | re.ASCII,
)
_QUANTITY = re.compile(
    rf"(?P<number>{_DIGITS}(e[-+]?\d{{1,3}})?)\s*(?P<unit>.*)",
    re.IGNORECASE | re.ASCII,
)
_POWERS_OF_COUNTS = {
    "": 0,
    **dict.fromkeys(("k", "thousand"), 1),
    **dict.fromkeys(("m", "million"), 2),
    **dict.fromkeys(("g", "b", "bn", "billion"), 3),
    **dict.fromkeys(("t", "trillion"), 4),
}
_SECONDS = {
    **dict.fromkeys(("ns", "nsec", "nanosecond"), 1e-9),
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "usec", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
}
_CURRENCIES = "$€£¥"
_PREFIXES = ("", "k", "M", "G", "T")
_EXAMPLES = "such as 100Mbit, 10 Gbps or 1.25GB/s"


def parse_bandwidth(text: str) -> float:
    """Bits a second. Raises `UsageError` for text that could mean either bits or bytes."""
    match = _BANDWIDTH.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None:
        raise UsageError(f"{text!r} is not a bandwidth. Give a number and a unit, {_EXAMPLES}.")
    number, prefix = float(re.sub("[,_]", "", match["number"])), match["prefix"]
    power = "_kmgt".index(prefix[:1].lower() or "_")
    binary = prefix.lower().endswith("i")
    amount = number * (1024 if binary else 1000) ** power
    if not 0 < 8 * amount < math.inf:
        raise UsageError(f"A bandwidth must be finite and above zero, {_EXAMPLES}, not {text!r}.")
    bits = _bits_in_unit(prefix, match["unit"], match["per_second"])
    if bits is None:
        prefix = _PREFIXES[power] + "i" * binary if prefix else _likely_prefix(number)
        stem = match["number"] + prefix
        raise UsageError(
            f"The bandwidth {text!r} is ambiguous. Write {stem}bit for bits a second, "
            f"or {stem}B/s for bytes, which is 8 times as much."
        )
    return amount * bits


def format_bandwidth(bits_per_second: float) -> str:
    """Such as `100Mbit`, to six digits. `parse_bandwidth` reads it back."""
    number, prefix = _with_prefix(bits_per_second, digits=6)
    return f"{number:g}{prefix}bit"


def parse_count(text: str) -> int:
    """Such as `250M`, `2.5e8` or `7B`."""
    number, unit = _split(text)
    if number is not None and (size := re.fullmatch(r"([kmgt])i?b", unit)):
        scale = (1024 if "i" in unit else 1000) ** _POWERS_OF_COUNTS[size[1]]
        raise UsageError(
            f"{text!r} is ambiguous. Write {number}{size[1].upper()} for that many, or "
            f"{number * scale / 4:.0f} for the float32 values in that many bytes."
        )
    if number is not None and unit in _POWERS_OF_COUNTS:
        count = number * 1000 ** _POWERS_OF_COUNTS[unit]
        if 1 <= count <= 10**15 and count == int(count):
            return int(count)
    raise UsageError(
        f"{text!r} is not a count. Give a whole number from 1 to 1e15, as in 40, 250M or 2.5e8."
    )


def parse_rate(text: str) -> int:
    """A count a second, such as `500M` or `500M/s`."""
    return parse_count(re.sub(f"{_PER_SECOND}$", "", text.strip(), flags=re.IGNORECASE))


def parse_seconds(text: str, *, zero: bool = False) -> float:
    number, unit = _split(text)
    if number == 0 and zero:
        return 0.0
    if number and unit in ("", "m"):
        longer = f"{number:g}min for minutes" if unit else f"{number:g}s for seconds"
        raise UsageError(
            f"{text!r} is ambiguous. Write {longer}, or {number:g}ms for milliseconds."
        )
    scale = _SECONDS.get(unit) or _SECONDS.get(unit.removesuffix("s"))
    if number and scale and 1e-9 <= float(number) * scale <= 1e9:
        return float(number) * scale
    raise UsageError(f"{text!r} is not a time from 1ns to 1e9s. Give one such as 50ms or 1.2s.")


def parse_delay(text: str) -> float:
    return parse_seconds(text, zero=True)


def parse_loss(text: str) -> float:
    """A share. A bare 0.1 could be a share or a percentage, so it needs its sign."""
    number, unit = _split(text)
    if number is not None and (unit in ("%", "percent") or (not number and not unit)):
        return float(number / 100)
    if number is not None and not unit:
        as_share = f", or {100 * number:g}% if it is a share" * (number < 1)
        raise UsageError(f"{text!r} is ambiguous. Write {number:g}%{as_share}.")
    raise UsageError(f"{text!r} is not a share of the packets. Give one such as 0.1%.")


def format_delay(seconds: float) -> str:
    """Such as `20ms`. `parse_delay` reads it back."""
    return f"{1000 * seconds:g}ms"


def format_share(share: float) -> str:
    return f"{100 * share:g}%"


def parse_price(text: str) -> float:
    """For one hour, in any currency."""
    number, unit = _split(text.strip().lstrip(_CURRENCIES))
    hourly = re.fullmatch(r"((/|per) ?(h|hr|hour))?", unit.lstrip(_CURRENCIES + " "))
    if number is None or not hourly or number > 10**12:
        raise UsageError(f"{text!r} is not an hourly price. Give one such as 3.06.")
    return float(number)


def format_bytes(count: float) -> str:
    number, prefix = _with_prefix(count, digits=3)
    return f"{number:,g} {prefix}B"


def format_seconds(seconds: float) -> str:
    rounded = float(f"{seconds:.3g}")
    return f"{rounded:,.12g} s" if rounded >= 1 else f"{1000 * rounded:g} ms"


def _with_prefix(value: float, digits: int) -> tuple[float, str]:
    rounded = float(f"{value:.{digits}g}")  # first, or 999,999,999 would be 1000M
    power = sum(rounded >= 1000**step for step in range(1, len(_PREFIXES)))
    return rounded / 1000**power, _PREFIXES[power]


def _split(text: str) -> tuple[Decimal | None, str]:
    if not (match := _QUANTITY.fullmatch(text.strip())):
        return None, ""
    return Decimal(re.sub("[,_]", "", match["number"])), match["unit"].casefold()


def _bits_in_unit(prefix: str, unit: str, per_second: str) -> int | None:
    if len(unit) > 1:
        return 8 if unit.lower().startswith("byte") else 1  # GbE is gigabit Ethernet
    # The case of a lone "b" counts only where it looks chosen: people write "10GB Ethernet".
    if unit == "b" and (per_second == "ps" or prefix[:1].isupper()):
        return 1
    if unit == "B" and per_second not in ("", "PS"):
        return 8
    return None


def _likely_prefix(number: float) -> str:
    return "G" if number < 100 else "M" if number < 1e6 else ""
