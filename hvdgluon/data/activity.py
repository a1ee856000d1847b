"""Lets a loader tell a peek at one batch from a loop that trained on it and then stopped."""

_steps = 0


def note_training_step() -> None:
    global _steps
    _steps += 1


def training_steps() -> int:
    return _steps
