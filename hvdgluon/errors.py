"""The errors that hvdgluon raises on purpose. The command line shows them without a traceback."""


class HvdgluonError(Exception):
    """A failure whose message names the cause and the cure."""


class UsageError(HvdgluonError, ValueError):
    """An argument, a file or a combination of settings cannot be right."""


class JobError(HvdgluonError, RuntimeError):
    """The job cannot go on: its ranks disagree, or one of its processes failed."""


def require_at_least(option: str, value: int, least: int) -> None:
    if value < least:
        raise UsageError(f"{option} must be at least {least}, not {value}.")
