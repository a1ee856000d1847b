"""How a server's answer reaches one worker.

Replies to commands carry no data, so the server writes a page of the answer into a key and the
worker pulls it. Workers share the key, so a page starts with the request that it answers.
"""

import struct

import numpy as np

_HEADER = struct.Struct("<qqqq")  # worker, request, page, bytes in the whole answer
VALUES = 1 << 18
PAGE_BYTES = 4 * VALUES - _HEADER.size


def write_page(mailbox: np.ndarray, address: tuple[int, int, int], answer: bytes) -> None:
    page = address[2]
    content = _HEADER.pack(*address, len(answer))
    content += answer[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]
    mailbox.view(np.uint8)[: len(content)] = np.frombuffer(content, np.uint8)


def read_page(mailbox: np.ndarray, address: tuple[int, int, int]) -> tuple[bytes, bool] | None:
    """The page and whether it is the last; None if another worker's page has replaced it."""
    *found, total = _HEADER.unpack_from(mailbox.data)
    if tuple(found) != address:
        return None
    remaining = total - address[2] * PAGE_BYTES
    content = mailbox.view(np.uint8)[_HEADER.size :][:remaining]
    return content.tobytes(), remaining <= PAGE_BYTES
