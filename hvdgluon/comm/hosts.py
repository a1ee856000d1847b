"""Which ranks share a host. The kvstore does not know."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def host_identity(label: str) -> str:
    """Equal for ranks of one host. Cloned machines share a name; network namespaces share more."""
    parts = [os.environ.get("HVDGLUON_HOST", label), socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/net"))
    return " ".join(parts)


class Hosts:
    def __init__(self, identities: Sequence[str], rank: int) -> None:
        self.local_ranks = [r for r, host in enumerate(identities) if host == identities[rank]]
        """The job's ranks on this host."""
        self.local_rank = self.local_ranks.index(rank)
        self.local_size = len(self.local_ranks)
        self.leaders = sorted({identities.index(host) for host in set(identities)})
        """The first rank of each host."""
        local_ranks = [identities[:r].count(host) for r, host in enumerate(identities)]
        self.cross_rank = local_ranks[:rank].count(self.local_rank)
        self.cross_size = local_ranks.count(self.local_rank)
        """As in Horovod: the hosts that have a rank of this local rank."""
