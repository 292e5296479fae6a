"""What the three ways of asking a teacher share: storing its labels, and stopping when it gives none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ...core.console import Progress
from ...core.errors import GproError
from ...core.settings import ImageFit
from ...remote.prices import dollars_text
from ...remote.spending import Budget, JunkGuard
from ...store.database import Store
from ...store.spool import Row
from ..failures import Failures, Label
from .teacher import Teacher

Outcome = tuple[str, Label]  # With its sample id.

_ANY_LABEL = "FROM labels WHERE teacher_key = ? AND cause IS NOT NULL LIMIT 1"
_PROBLEMS = "SELECT sample_id FROM label_problems WHERE teacher_key = ?"


class AllRejected(GproError):
    def __init__(self, example: Label) -> None:
        said = example.evidence or ""
        super().__init__(f"The teacher rejected every request, so its rows stay pending. Check --teacher ({said})")


@dataclass(frozen=True)
class Work:
    """`pending` lists what is left to label, afresh at each call. `fit` gives the student's pixels.

    `conclude` is called once it is done, and stops any later work if it raises.
    """

    run_id: str
    fit: ImageFit
    pending: Callable[[], Failures]
    is_audit: bool = False
    conclude: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Job:
    store: Store
    teacher: Teacher
    work: Work
    budget: Budget
    progress: Progress

    def keep(self, labels: Sequence[tuple[str, Label]], run_id: str | None = None, **paid_with: Sequence[Row]) -> None:
        """Store labels by sample id, in one step with the rows that account for them."""
        teacher, run_id = self.teacher, run_id or self.work.run_id
        rows = [label.row(run_id, sample_id, teacher.name, teacher.key) for sample_id, label in labels]
        self.store.write(labels=rows, **paid_with)
        self.progress.advance(len(rows), f"{dollars_text(self.budget.settled_now)} spent" if teacher.price else "")


class LabelFilter(JunkGuard[Outcome]):
    def __init__(self, job: Job) -> None:
        super().__init__(has_worked=bool(job.store.rows(_ANY_LABEL, [job.teacher.key])))
        # These are asked again only by --retry-problems. That they fail again says nothing about the teacher.
        problems = job.store.rows(_PROBLEMS, [job.teacher.key]) if self.has_worked else []
        self._hard_rows = {row["sample_id"] for row in problems}

    def take(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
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


@contextmanager
def filtering(job: Job) -> Iterator[LabelFilter]:
    """A filter whose held outcomes are stored at the end, unless the teacher is to blame for them."""
    label_filter = LabelFilter(job)
    try:
        yield label_filter
    finally:
        if problems := label_filter.release():
            job.keep(problems)
    label_filter.check(finished=True)


def _no_labels(example: Label) -> GproError:
    advice = "Raise --reply-tokens" if example.problem == "cut-off reply" else "Check --teacher and --prompt"
    return GproError(
        f"The teacher's replies hold no label, so their rows stay pending. {advice}, then run again "
        f"({example.problem}: {(example.reply or example.evidence or '')[:80]!r})"
    )
