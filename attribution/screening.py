"""Which of a teacher's problems are stored with their rows, and which mean that the teacher does not work."""

from collections.abc import Sequence

from ..core.errors import GproError
from ..inference.junk import JunkGuard
from .failures import Label
from .jobs import AllRejected, Job

Outcome = tuple[str, Label]  # With its sample id.

_ANY_LABEL = "FROM labels WHERE teacher_key = ? AND cause IS NOT NULL LIMIT 1"
_PROBLEMS = "SELECT sample_id FROM label_problems WHERE teacher_key = ?"


class LabelScreen(JunkGuard[Outcome]):
    def __init__(self, job: Job) -> None:
        super().__init__(has_worked=bool(job.store.rows(_ANY_LABEL, [job.teacher.key])))
        # These are asked again only by --retry-problems. That they fail again says nothing about the teacher.
        problems = job.store.rows(_PROBLEMS, [job.teacher.key]) if self.has_worked else []
        self._hard_rows = {row["sample_id"] for row in problems}

    def sift(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """What can be stored, now that these have come together. It may include outcomes held from before."""
        passed = []
        for sample_id, label in outcomes:
            if label.cause is not None or sample_id in self._hard_rows:
                passed.append((sample_id, label))
            elif label.problem == "rejected request":
                self.hold((sample_id, label), AllRejected(label), paid_replies=0)
            else:
                self.hold((sample_id, label), _no_labels(label), paid_replies=1)
        if any(label.cause is not None for _, label in passed):
            self.note_good()
            passed += self.release()
        return passed


def _no_labels(example: Label) -> GproError:
    advice = "Raise --reply-tokens" if example.problem == "cut-off reply" else "Check --teacher and --prompt"
    return GproError(
        f"The teacher's replies hold no label, so their rows stay pending. {advice}, then run again "
        f"({example.problem}: {(example.reply or example.evidence or '')[:80]!r})"
    )
