"""One loop over a loader: how far it has come, and whether the script trains in it."""

from dataclasses import dataclass

from hvdgluon.data.activity import training_steps


@dataclass(eq=False)
class Loop:
    """How far one loop has come."""

    position: int
    steps_on_each_batch: bool
    """Whether a step has followed each batch but the latest. A new loop starts with the last's."""
    batches: int = 0
    previous_position: int = 0
    steps_at_yield: int = 0
    latest_was_trained: bool | None = None
    """Set when the loop ends."""

    def note_batch(self, position: int) -> None:
        if self.batches:
            so_far = self.steps_on_each_batch or self.batches == 1
            self.steps_on_each_batch = so_far and self.has_trained_on_latest()
        self.previous_position, self.position = self.position, position
        self.batches += 1
        self.steps_at_yield = training_steps()

    def has_trained_on_latest(self) -> bool:
        if self.latest_was_trained is None:
            return training_steps() > self.steps_at_yield
        return self.latest_was_trained

    def has_unused_batch(self) -> bool:
        """Whether the script steps after every batch, but has not after the latest one."""
        return self.steps_on_each_batch and not self.has_trained_on_latest()
