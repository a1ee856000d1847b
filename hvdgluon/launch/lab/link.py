"""What each host's link in the lab is like."""

from dataclasses import dataclass, fields
from typing import Any

from hvdgluon.errors import UsageError
from hvdgluon.units import (
    format_bandwidth,
    format_delay,
    format_share,
    parse_bandwidth,
    parse_delay,
    parse_loss,
)

# Beyond these, the engines time out while they connect.
_SLOWEST, _FASTEST = 1e5, 1e12
_LONGEST_DELAY, _HIGHEST_LOSS = 2.0, 0.2

PARSERS = {
    "bandwidth": parse_bandwidth,
    "latency": parse_delay,
    "jitter": parse_delay,
    "loss": parse_loss,
}
_FORMATS = {
    "bandwidth": format_bandwidth,
    "latency": format_delay,
    "jitter": format_delay,
    "loss": format_share,
}


@dataclass(frozen=True)
class Link:
    """`bandwidth` is in bits a second, each way.

    A packet takes `latency` seconds from host to host, and up to `jitter` more or less. The share
    `loss` of the packets never arrives.
    """

    bandwidth: float | None = None
    latency: float = 0
    jitter: float = 0
    loss: float = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int | float) and (name, value) != ("bandwidth", None):
                raise UsageError(f"The {name} must be a number, not {value!r}.")
        if self.bandwidth is not None and not _SLOWEST <= self.bandwidth <= _FASTEST:
            raise UsageError(
                f"The network lab has no links of {format_bandwidth(self.bandwidth)}. Choose a "
                f"bandwidth from {format_bandwidth(_SLOWEST)} to {format_bandwidth(_FASTEST)}."
            )
        if not 0 <= self.latency <= _LONGEST_DELAY:
            raise UsageError(
                f"The network lab has no latency of {format_delay(self.latency)}. Choose one up "
                f"to {format_delay(_LONGEST_DELAY)}."
            )
        if not 0 <= self.jitter <= self.latency:
            raise UsageError(
                f"A jitter of {format_delay(self.jitter)} needs a latency of at least as much, "
                "since it also shortens the delay. Raise --latency, or lower --jitter."
            )
        if not 0 <= self.loss <= _HIGHEST_LOSS:
            raise UsageError(
                f"TCP stalls at a loss of {format_share(self.loss)}. Choose one up to "
                f"{format_share(_HIGHEST_LOSS)}."
            )

    @staticmethod
    def read(**given: Any) -> "Link":
        """From numbers, or from texts as users type them. None leaves a property out."""
        values = {}
        for name, value in given.items():
            try:
                values[name] = PARSERS[name](value) if isinstance(value, str) else value
            except UsageError as error:
                raise UsageError(f"--{name}: {error}") from None
        return Link(**{name: value for name, value in values.items() if value is not None})

    @staticmethod
    def of(setting: Any) -> "Link":
        return Link(*(getattr(setting, field.name) for field in fields(Link)))

    @property
    def texts(self) -> dict[str, str]:
        """The properties that are set, as `read` takes them. Without any there is no lab."""
        return {name: _FORMATS[name](value) for name, value in vars(self).items() if value}
