"""Errors that are expected. Anything else is a bug, and keeps its traceback."""


class GproError(Exception):
    """Something the user can put right. The message is one line and says how."""


class UsageError(GproError):
    """An argument that cannot be meant as given."""


class RowError(GproError):
    """One row cannot be used; the others go on. `reason` is short, so rows can be counted by it."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.detail = detail


def first_line(error: BaseException) -> str:
    """What another library's error says, cut to fit a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
