"""Asking before money is spent or data leaves the machine."""

from .errors import GproError
from .progress import stderr


def require_consent(question: str) -> None:
    stderr.print(f"{question} [y/N] ", end="")
    try:
        answer = input()
    except (EOFError, OSError):
        stderr.print()
        raise GproError("Nobody is here to answer, so nothing was sent. Add --yes to agree.") from None
    if answer.strip().lower() not in ("y", "yes"):
        raise GproError("Nothing was sent.")
