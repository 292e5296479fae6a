"""How many tokens may wait in the account's batch queue. Only a refusal tells, and other jobs share the queue."""

import math
import re


class QueueLimit:
    """Halves at a refusal and doubles at a success, so that a queue that was full for a while does no lasting harm.

    A `load` is the tokens of one batch and of those that were open when it was submitted.
    """

    def __init__(self, given: int | None) -> None:
        self._ceiling: float = given or math.inf
        self._learned = math.inf

    def tokens(self, at_least: int = 0) -> float:
        """Only a limit that the user or the server stated can be below `at_least`."""
        return min(self._ceiling, max(self._learned, at_least))

    def note_refused(self, load: int, message: str) -> None:
        if stated := re.search(r"Limit: (\d[\d,]*) enqueued tokens", message):
            self._ceiling = min(self._ceiling, limit := int(stated[1].replace(",", "")))
            if load > limit:
                return
        self._learned = min(self._learned, load / 2)

    def note_accepted(self, load: int) -> None:
        self._learned = max(self._learned, 2 * load)
