"""Keeping the workspace's spending under a cap.

Money is written down at its worst case before a request leaves, and corrected when the bill is known. So
requests in flight, open batches and requests cut off by a crash all count.
"""

import math
import uuid
from dataclasses import dataclass, field

from ..core.errors import GproError
from ..store.database import Store
from ..store.runs import now
from ..store.spool import Row
from .prices import dollars_text


@dataclass(frozen=True)
class Reservation:
    dollars: float
    charge_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class BudgetReached(GproError):
    def __init__(self, budget: "Budget") -> None:
        super().__init__(
            f"Stopped at {dollars_text(budget.committed)} for this workspace, as one more request could pass "
            f"--max-cost {budget.cap:g}. The labels so far are a fair sample; raise --max-cost for more."
        )


def total_spending(store: Store) -> float:
    return float(store.rows("SELECT coalesce(sum(dollars), 0) AS dollars FROM charges")[0]["dollars"])


class Budget:
    """Its methods return rows of `charges`, for the caller to write together with what they pay for."""

    def __init__(self, store: Store, model: str, cap: float | None) -> None:
        self._model, self.cap = model, math.inf if cap is None else cap
        self.committed = total_spending(store)
        self.settled_now = 0.0

    def has_room(self, dollars: float) -> bool:
        return self.committed + dollars <= self.cap

    def reserve(self, reservation: Reservation) -> Row:
        self.committed += reservation.dollars
        return self._row(reservation, reservation.dollars, settled=False)

    def settle(self, reservation: Reservation, dollars: float | None) -> Row:
        """With no bill to go by, the worst case stands."""
        charged = reservation.dollars if dollars is None else dollars
        self.committed += charged - reservation.dollars
        self.settled_now += charged
        return self._row(reservation, charged, settled=dollars is not None)

    def _row(self, reservation: Reservation, dollars: float, settled: bool) -> Row:
        charge_id = reservation.charge_id
        return {
            "charge_id": charge_id,
            "model": self._model,
            "dollars": dollars,
            "settled": settled,
            "charged_at": now(),
        }
