"""Telling a row that a teacher or judge cannot do from a teacher or judge that does not work."""

from typing import Generic, TypeVar

from ..core.errors import GproError

T = TypeVar("T")

# So many useless outcomes in a row are no longer the rows' fault.
JUNK_LIMIT = 20
# Rejections are free, so a model that has worked before is allowed more of them.
_FREE_JUNK_LIMIT = 100


class JunkGuard(Generic[T]):
    """Holds useless outcomes back until a good one shows that their rows were at fault.

    What it never releases is never stored, so those rows are asked again once the model is put right.
    """

    def __init__(self, has_worked: bool) -> None:
        self.has_worked = has_worked
        self.verdict: GproError | None = None  # Why the outcomes that it holds cannot be blamed on their rows.
        self._held: list[T] = []
        self._streak = self._paid = 0

    @property
    def must_stop(self) -> bool:
        return self._paid >= JUNK_LIMIT or self._streak >= (_FREE_JUNK_LIMIT if self.has_worked else JUNK_LIMIT)

    def hold(self, outcome: T, complaint: GproError, paid_replies: int) -> None:
        self._held.append(outcome)
        self._streak, self._paid = self._streak + 1, self._paid + paid_replies
        if self.must_stop or not self.has_worked:
            self.verdict = complaint

    def note_good(self) -> None:
        self.has_worked, self.verdict, self._streak, self._paid = True, None, 0, 0

    def release(self) -> list[T]:
        """The outcomes to store. Call it after a good one, and when the work ends."""
        if self.verdict is not None:
            return []
        released, self._held = self._held, []
        return released
