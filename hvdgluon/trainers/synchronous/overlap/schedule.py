"""The size of the messages, and their order. Pure functions, so all ranks plan alike."""

import heapq
import math
from collections.abc import Sequence

from hvdgluon.comm.link import Link
from hvdgluon.tensors.layout import Bucket, Message

VERDICT = -1
"""In an order, the message that tells whether all ranks' gradients are finite."""

_SMALLEST, _LARGEST = 1 << 12, 1 << 20
_MOST_MESSAGES = 48
_MESSAGE_SECONDS, _IN_FLIGHT, _LATENCIES = 0.01, 4, 16
_SMALLEST_ON_ONE_HOST, _MESSAGES_ON_ONE_HOST = 1 << 17, 8


def message_size(length: int, link: Link | None) -> int:
    """In values, for a buffer of that length. Without a `link`, the ranks share a host.

    A message is long enough to dwarf its fixed cost. It is no longer than that, because an urgent
    one waits for those in flight.
    """
    if link is None:
        return min(max(_SMALLEST_ON_ONE_HOST, length // _MESSAGES_ON_ONE_HOST), _LARGEST)
    values = max(_MESSAGE_SECONDS / link.seconds_per_value, length / _MOST_MESSAGES, _SMALLEST)
    return min(2 ** round(math.log2(values)), _LARGEST)


def messages_in_flight(messages: Sequence[Message], link: Link | None) -> int:
    """Enough to dwarf the latency."""
    if link is None:
        return _IN_FLIGHT
    seconds = max(stop - start for _, start, stop in messages) * link.seconds_per_value
    return max(_IN_FLIGHT, round(_LATENCIES * link.latency / seconds))


def with_last_together(
    buckets: Sequence[Bucket], ready_at: Sequence[float], link: Link
) -> list[float]:
    """For an engine that sums in rounds: the last buckets wait for the end of backward.

    A round that was still under way then would keep the most urgent one waiting.
    """
    times, seconds = list(ready_at), 0.0
    for number in sorted(range(len(times)), key=times.__getitem__, reverse=True):
        seconds += (buckets[number].stop - buckets[number].start) * link.seconds_per_value
        if times[number] > -2 * link.latency and seconds < link.latency:
            times[number] = 0.0
    return times


def plan_order(
    messages: Sequence[Message], ready_at: Sequence[float], seconds_per_value: float
) -> list[int]:
    """Indices of `messages`, and `VERDICT`. Buckets are `ready_at` times up to 0, backward's end.

    Whenever the link is free, it takes the most urgent message that is ready. The later backward
    produces a gradient, the sooner the next forward pass needs its weight.
    """
    coming = [(ready_at[message.bucket], number) for number, message in enumerate(messages)]
    coming = sorted([*coming, (max(ready_at), len(messages))], reverse=True)
    ready: list[tuple[float, int, int]] = []
    order, now = [], -math.inf
    while coming or ready:
        if not ready:
            now = max(now, coming[-1][0])
        while coming and coming[-1][0] <= now:
            since, number = coming.pop()
            bucket = messages[number].bucket if number < len(messages) else len(ready_at)
            heapq.heappush(ready, (-since, -bucket, number))
        number = heapq.heappop(ready)[2]
        if number == len(messages):
            order.append(VERDICT)
        else:
            order.append(number)
            now += (messages[number].stop - messages[number].start) * seconds_per_value
    return order
