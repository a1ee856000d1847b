"""The two meanings of step()'s argument."""

from hvdgluon.errors import JobError
from hvdgluon.group.roll_call import by_rank


class Counting:
    """Each rank passes its own samples."""

    name = "Trainer"

    def total(self, stepping: dict[int, float], waiting: dict[int, float]) -> float:
        """The global weight. The `waiting` ranks may have seen only part of the window."""
        return sum(stepping.values()) + sum(waiting.values())

    def share(self, total: float, rank: int) -> float:
        """What a rank would have passed, had rank 0 seen all of `total`."""
        return 0.0 if rank else total


class CountingTotals(Counting):
    """Each rank passes the samples of all ranks."""

    name = "KVStoreTrainer"

    def total(self, stepping: dict[int, float], waiting: dict[int, float]) -> float:
        if len(set(stepping.values())) > 1:
            shown = by_rank({rank: f"{weight:.10g}" for rank, weight in stepping.items()})
            raise JobError(
                "KVStoreTrainer.step() takes the total batch over all workers, but the workers "
                f"passed different values: {shown}. Pass the total ({sum(stepping.values()):.10g}) "
                "everywhere, or use hvdgluon.Trainer, whose step() takes each rank's own count."
            )
        return max((stepping or waiting).values())

    def share(self, total: float, rank: int) -> float:
        return total
