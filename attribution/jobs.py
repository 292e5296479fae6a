"""What the three ways of asking a teacher have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..core.errors import GproError
from ..core.progress import Progress
from ..core.settings import ImageFit
from ..inference.budget import Budget
from ..inference.prices import dollars_text
from ..store.database import Store
from ..store.spool import Row
from .failures import Failures, Label
from .teacher import Teacher


class AllRejected(GproError):
    def __init__(self, example: Label) -> None:
        said = example.evidence or ""
        super().__init__(f"The teacher rejected every request, so its rows stay pending. Check --teacher ({said})")


@dataclass(frozen=True)
class Job:
    """`pending` lists what is left to label, afresh at each call. `fit` gives the student's pixels."""

    store: Store
    teacher: Teacher
    run_id: str
    fit: ImageFit
    pending: Callable[[], Failures]
    budget: Budget
    progress: Progress

    def keep(self, labels: Sequence[tuple[str, Label]], run_id: str | None = None, **paid_with: Sequence[Row]) -> None:
        """Store labels by sample id, in one step with the rows that account for them."""
        teacher = self.teacher
        rows = [label.row(run_id or self.run_id, sample_id, teacher.name, teacher.key) for sample_id, label in labels]
        self.store.write(labels=rows, **paid_with)
        self.progress.advance(len(rows), f"{dollars_text(self.budget.settled_now)} spent" if teacher.price else "")
